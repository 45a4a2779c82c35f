/* What the programs that time the bare machine share. Define _GNU_SOURCE before including this. */
#pragma once

#include <sched.h>

/* Ends the program unless `ok`. Each defines it, as it may have a process to end first. */
static void must(int ok, const char *what);

static void pin_to_nth_allowed_cpu(int n) {
    cpu_set_t allowed, one;
    must(!sched_getaffinity(0, sizeof allowed, &allowed) && CPU_COUNT(&allowed) > 1, "two CPUs");
    int cpu = 0;
    while (!CPU_ISSET(cpu, &allowed) || n--) cpu++;
    CPU_ZERO(&one);
    CPU_SET(cpu, &one);
    must(!sched_setaffinity(0, sizeof one, &one), "pin");
}
