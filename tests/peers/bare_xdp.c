/* bare_xdp INTERFACE FAR_NETWORK
 *
 * Prints the one-way time in ns of a short frame between two AF_XDP sockets, in generic mode and
 * with no library, headers or checks. They are on the two ends of a veth pair, which have the same
 * name here and in the network namespace FAR_NETWORK. */
#define _GNU_SOURCE
#include <fcntl.h>
#include <linux/bpf.h>
#include <linux/if_link.h>
#include <linux/if_xdp.h>
#include <net/if.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#include "bare.h"

enum { DEPTH = 64, FRAME = 2048, LENGTH = 60, WARM_UP = 2000, TRIPS = 30000 };
/* The ethertype for experiments. */
enum { TYPE_HIGH = 0x88, TYPE_LOW = 0xb5 };

struct ring {
    _Atomic uint32_t *producer, *consumer;
    void *entries;
};

static void must(int ok, const char *what) {
    if (ok) return;
    perror(what);
    exit(1);
}

static int bpf(int command, union bpf_attr arguments) {
    int result = syscall(SYS_bpf, command, &arguments, sizeof arguments);
    must(result >= 0, "bpf");
    return result;
}

/* The program takes every frame, so the interface carries nothing else meanwhile. */
static void steer_to(int socket, int interface) {
    int queue = 0, map = bpf(BPF_MAP_CREATE, (union bpf_attr){
        .map_type = BPF_MAP_TYPE_XSKMAP, .key_size = 4, .value_size = 4, .max_entries = 1});
    bpf(BPF_MAP_UPDATE_ELEM, (union bpf_attr){
        .map_fd = map, .key = (uintptr_t)&queue, .value = (uintptr_t)&socket});
    struct bpf_insn code[] = {
        {BPF_LD | BPF_DW | BPF_IMM, BPF_REG_1, BPF_PSEUDO_MAP_FD, 0, map},
        {0},
        {BPF_ALU64 | BPF_MOV | BPF_K, BPF_REG_2, 0, 0, queue},
        {BPF_ALU64 | BPF_MOV | BPF_K, BPF_REG_3, 0, 0, XDP_PASS},
        {BPF_JMP | BPF_CALL, 0, 0, 0, BPF_FUNC_redirect_map},
        {BPF_JMP | BPF_EXIT, 0, 0, 0, 0},
    };
    int program = bpf(BPF_PROG_LOAD, (union bpf_attr){
        .prog_type = BPF_PROG_TYPE_XDP, .insn_cnt = sizeof code / sizeof *code,
        .insns = (uintptr_t)code, .license = (uintptr_t)"", .prog_flags = BPF_F_XDP_HAS_FRAGS});
    bpf(BPF_LINK_CREATE, (union bpf_attr){.link_create = {
        .prog_fd = program, .target_ifindex = interface, .attach_type = BPF_XDP,
        .flags = XDP_FLAGS_SKB_MODE}});
}

static struct ring ring_of(int socket, int name, struct xdp_ring_offset at, off_t place, size_t entry) {
    must(!setsockopt(socket, SOL_XDP, name, &(int){DEPTH}, sizeof(int)), "ring");
    char *start = mmap(NULL, at.desc + DEPTH * entry, PROT_READ | PROT_WRITE, MAP_SHARED, socket, place);
    must(start != MAP_FAILED, "mmap");
    return (struct ring){(void *)(start + at.producer), (void *)(start + at.consumer), start + at.desc};
}

static double now(void) {
    struct timespec t;
    clock_gettime(CLOCK_MONOTONIC, &t);
    return t.tv_sec * 1e9 + t.tv_nsec;
}

int main(int argc, char **argv) {
    int ready[2];
    must(argc == 3 && !pipe(ready), "usage: bare_xdp INTERFACE FAR_NETWORK");
    int side = fork() == 0;
    alarm(30);
    if (side) must(!setns(open(argv[2], O_RDONLY), CLONE_NEWNET), argv[2]);
    pin_to_nth_allowed_cpu(side);

    int fd = socket(AF_XDP, SOCK_RAW, 0), interface = if_nametoindex(argv[1]);
    unsigned char *frames = mmap(NULL, 2 * DEPTH * FRAME, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    static struct xdp_umem_reg memory = {.len = 2 * DEPTH * FRAME, .chunk_size = FRAME};
    memory.addr = (uintptr_t)frames;
    must(!setsockopt(fd, SOL_XDP, XDP_UMEM_REG, &memory, sizeof memory), "frames");
    struct xdp_mmap_offsets at;
    must(!getsockopt(fd, SOL_XDP, XDP_MMAP_OFFSETS, &at, &(socklen_t){sizeof at}), "offsets");
    struct ring fill = ring_of(fd, XDP_UMEM_FILL_RING, at.fr, XDP_UMEM_PGOFF_FILL_RING, 8),
                done = ring_of(fd, XDP_UMEM_COMPLETION_RING, at.cr, XDP_UMEM_PGOFF_COMPLETION_RING, 8),
                in = ring_of(fd, XDP_RX_RING, at.rx, XDP_PGOFF_RX_RING, sizeof(struct xdp_desc)),
                out = ring_of(fd, XDP_TX_RING, at.tx, XDP_PGOFF_TX_RING, sizeof(struct xdp_desc));
    uint64_t *empty = fill.entries;
    struct xdp_desc *arrived = in.entries, *leaving = out.entries;
    for (int i = 0; i < DEPTH; i++) {
        empty[i] = i * FRAME;
        leaving[i] = (struct xdp_desc){.addr = DEPTH * FRAME, .len = LENGTH};
    }
    *fill.producer = DEPTH;
    frames[DEPTH * FRAME + 12] = TYPE_HIGH;
    frames[DEPTH * FRAME + 13] = TYPE_LOW;
    struct sockaddr_xdp name = {.sxdp_family = AF_XDP, .sxdp_flags = XDP_COPY, .sxdp_ifindex = interface};
    must(!bind(fd, (void *)&name, sizeof name), "bind");
    steer_to(fd, interface);
    must((side ? write(ready[1], "", 1) : read(ready[0], &(char){0}, 1)) == 1, "pipe");

    uint32_t sent = 0, taken = 0;
    double start = 0;
    for (int turn = -2 * WARM_UP; turn < 2 * TRIPS; turn++) {
        if (turn == 0) start = now();
        if ((turn & 1) == side) {
            atomic_store_explicit(out.producer, ++sent, memory_order_release);
            must(!sendto(fd, NULL, 0, MSG_DONTWAIT, NULL, 0), "send");
            atomic_store_explicit(done.consumer, *done.producer, memory_order_release);
            continue;
        }
        for (int is_ours = 0; !is_ours;) {
            while (atomic_load_explicit(in.producer, memory_order_acquire) == taken) {}
            uint64_t frame = arrived[taken % DEPTH].addr;
            is_ours = frames[frame + 12] == TYPE_HIGH && frames[frame + 13] == TYPE_LOW;
            empty[taken++ % DEPTH] = frame;
            atomic_store_explicit(in.consumer, taken, memory_order_release);
            atomic_store_explicit(fill.producer, DEPTH + taken, memory_order_release);
        }
    }
    if (side) return 0;
    printf("%.0f\n", (now() - start) / (2 * TRIPS));
    wait(NULL);
    return 0;
}
