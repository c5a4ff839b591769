// A program of its own, though it stands beside a binding.
int main() { k<<<1, 1>>>(); return cudaGetLastError(); }
