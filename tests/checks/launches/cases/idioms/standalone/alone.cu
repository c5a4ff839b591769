// Other files define these names, but this one neither includes nor declares them.
void function() { k<<<1, 1>>>(); settle(); }  // expect: unchecked-launch
void macro() { k<<<1, 1>>>(); FROM_A_CYCLE(); }  // expect: unchecked-launch
void launcher() { k<<<1, 1>>>(); second_half(); C10_CUDA_KERNEL_LAUNCH_CHECK(); }
void undeclared_namesake() { checked_by_its_caller(1, s); }
__global__ void device_namesake() { returns_no_status(s); }
