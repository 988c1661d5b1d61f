/* The threads that kernels run on. One caller at a time. */
#pragma once
#include <stddef.h>

typedef void Task(const void *job, int index);

/* Sets how many threads share a job, the caller included. */
void pool_use(int threads);

/* Runs task(job, 0) to task(job, count - 1), in any order, and returns when all have ended. */
void pool_run(Task *task, const void *job, int count);

/* Memory that belongs to the calling thread and lasts until its next request for the same use. */
typedef enum { FOR_JOB, FOR_TASK } ScratchUse;
void *scratch(ScratchUse use, size_t bytes);
