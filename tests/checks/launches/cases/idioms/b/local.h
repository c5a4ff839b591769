#define AFTER()
