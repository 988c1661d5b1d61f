/* Runs kernel calls for a test in another process: see remote_kernels.py. It first prints the sets that
 * it can run. Each buffer gets a block of exactly its size, so a sanitizer sees any access past it. */
#include <stdio.h>
#include <stdlib.h>

#include "pool.h"
#include "processor.h"

static void receive(void *to, size_t bytes) {
    if (fread(to, 1, bytes, stdin) != bytes) exit(0);
}

int main(void) {
    InstructionSet sets[MAX_SETS];
    for (int i = 0, count = find_usable(sets); i < count; i++) printf("%s ", sets[i].name);
    puts("");
    while (!fflush(stdout)) {
        struct { uint64_t set, threads, calls, buffers, pointers; } request;
        receive(&request, sizeof request);
        Call *calls = malloc(request.calls * sizeof(Call));
        receive(calls, request.calls * sizeof(Call));
        uint64_t sizes[request.buffers + 1];
        void *buffers[request.buffers + 1];
        for (size_t i = 0; i < request.buffers; i++) {
            receive(sizes + i, sizeof *sizes);
            if (posix_memalign(buffers + i, 64, sizes[i])) return 1;
            receive(buffers[i], sizes[i]);
        }
        for (size_t i = 0; i < request.pointers; i++) {
            struct { uint64_t word, buffer, offset; } pointer;
            receive(&pointer, sizeof pointer);
            ((char **)calls)[pointer.word] = (char *)buffers[pointer.buffer] + pointer.offset;
        }
        pool_use(request.threads);
        for (size_t i = 0; i < request.calls; i++) sets[request.set].kernels->run(calls + i);
        for (size_t i = 0; i < request.buffers; i++) fwrite(buffers[i], 1, sizes[i], stdout), free(buffers[i]);
        free(calls);
    }
}
