/* A processor with every extension, under a Linux that refuses AMX if REFUSE_AMX is in the environment. */
#include <stdbool.h>
#include <stdlib.h>
#include <sys/syscall.h>
#include <unistd.h>

bool tiles_are_permitted;

#define __builtin_cpu_supports(extension) true
#define __get_cpuid_count(leaf, subleaf, a, b, c, d) (*(a) = *(b) = *(c) = *(d) = ~0u)
#define syscall(number, request, feature) \
    ((number) == SYS_arch_prctl && (request) == 0x1023 && (feature) == 18 && !getenv("REFUSE_AMX") ? !(tiles_are_permitted = true) : -1)
