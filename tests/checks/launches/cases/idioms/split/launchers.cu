// Functions that other files call.
void checked_by_its_caller(int n, cudaStream_t s) { k<<<n, 1, 0, s>>>(); }
void checked_two_calls_up(int n, cudaStream_t s) { k<<<n, 1, 0, s>>>(); }
void forgotten_by_its_caller(int n, cudaStream_t s) { k<<<n, 1, 0, s>>>(); }  // expect: unchecked-launch
void also_bound(int n, cudaStream_t s) { k<<<n, 1, 0, s>>>(); }  // expect: unchecked-launch
void followed_by_another(int n, cudaStream_t s) { k<<<n, 1, 0, s>>>(); }  // expect: unchecked-launch
static void private_namesake(int n, cudaStream_t s) { k<<<n, 1, 0, s>>>(); }  // expect: unchecked-launch
namespace gpu { void forward(int n, cudaStream_t s) { k<<<n, 1, 0, s>>>(); } }
int returns_no_status(cudaStream_t s) { k<<<1, 1, 0, s>>>(); return 0; }  // expect: unchecked-launch
