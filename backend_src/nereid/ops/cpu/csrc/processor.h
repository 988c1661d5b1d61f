/* Which instruction sets this processor and its operating system can run. */
#include "call.h"

#ifdef __x86_64__
#include <cpuid.h>
#endif
#ifdef BUILDS_AMX
#include <sys/syscall.h>
#include <unistd.h>
#endif
#ifdef BUILDS_NEON
#include <sys/auxv.h>
#endif

#define MAX_SETS 8

typedef struct {
    const char *name;
    const Kernels *kernels;
} InstructionSet;

#ifdef BUILDS_AMX
/* Linux kills a process that uses tiles without asking. An old kernel or a sandbox may refuse. */
static bool may_use_amx(void) {
    enum { BF16_TILE_AND_INT8 = 1 << 22 | 1 << 24 | 1 << 25, REQUEST_PERMISSION = 0x1023, TILE_DATA = 18 };
    unsigned a, b, c, d;
    return __get_cpuid_count(7, 0, &a, &b, &c, &d) && (d & BF16_TILE_AND_INT8) == BF16_TILE_AND_INT8 &&
           !syscall(SYS_arch_prctl, (long)REQUEST_PERMISSION, (long)TILE_DATA);
}
#endif

#ifdef BUILDS_AVXVNNI
static bool has_avxvnni(void) {
    unsigned a, b, c, d;
    return __get_cpuid_count(7, 1, &a, &b, &c, &d) && a & 1 << 4;
}
#endif

/* Lists them, best first, and gives their number. */
static int find_usable(InstructionSet sets[MAX_SETS]) {
    int count = 0;
#define OFFER(name, condition) if (condition) sets[count++] = (InstructionSet){#name, &name##_kernels}
#ifdef __x86_64__
    /* Every processor with these extensions also has the others that its isa_*.c file names. */
    const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
    const bool avx512 = __builtin_cpu_supports("avx512bw"), vnni = avx512 && __builtin_cpu_supports("avx512vnni");
    const bool bf16 = vnni && __builtin_cpu_supports("avx512bf16");
#ifdef BUILDS_AMX
    OFFER(amx, bf16 && may_use_amx());
#endif
    OFFER(avx512bf16, bf16);
    OFFER(avx512vnni, vnni);
    OFFER(avx512, avx512);
#ifdef BUILDS_AVXVNNI
    OFFER(avxvnni, avx2 && has_avxvnni());
#endif
    OFFER(avx2, avx2);
#endif
#ifdef BUILDS_NEON
    OFFER(neon, getauxval(AT_HWCAP) & HWCAP_ASIMDDP);
#endif
    OFFER(portable, true);
    return count;
}
