/* Passes a call on to the double in __init__.py, with every argument widened to 64 bits. */
#include <stdint.h>

typedef int (*Hook)(const char *call, const uint64_t *arguments, int count);
static Hook hook;

void set_hook(Hook given) { hook = given; }

#define W(value) ((uint64_t)(uintptr_t)(value))
#define PASS(call, ...) \
  hook(call, (uint64_t[]){__VA_ARGS__}, sizeof((uint64_t[]){__VA_ARGS__}) / sizeof(uint64_t))
