// The benchmark as it is. On the double its figures mean nothing.
#include "../../../bench/gpu/main.cpp"
