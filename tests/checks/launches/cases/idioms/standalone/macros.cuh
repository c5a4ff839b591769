// Relies on what its includer has included.
#define IN_A_HEADER(n) k<<<n, 1>>>()
#define LOST_ELSEWHERE(n) k<<<n, 1>>>()  // expect: unchecked-launch
inline void relies_on_includer() { k<<<1, 1>>>(); FROM_A_CYCLE(); }
