#include "local.h"
void run() { k<<<1, 1>>>(); AFTER(); }  // expect: unchecked-launch
