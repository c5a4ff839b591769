// Two headers have this name; the nearer one is meant.
#include "local.h"
void run() { k<<<1, 1>>>(); AFTER(); }
