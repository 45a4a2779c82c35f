/* Where the two halves of the component meet. src/abi.rs declares and documents the same. */
#pragma once

#include <stdatomic.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#pragma GCC visibility push(hidden)

enum { TAGWIRE_ADDRESS_LEN = 56, TAGWIRE_SHORT_LEN = 4096 };

/* How a call or a transfer ends. A positive number is an MPI error code. */
enum { TAGWIRE_DONE = 0, TAGWIRE_NOT_YET = -1, TAGWIRE_TRUNCATED = -2, TAGWIRE_CANCELLED = -3 };

#define TAGWIRE_ANY_PEER UINT32_MAX

struct route {
    uint32_t peer;
    uint32_t communicator;
};

struct status {
    size_t len;
    int source;
    int tag;
};

struct transfer {
    void *start;
    size_t len;
    struct opal_convertor_t *convertor;
    void (*on_end)(struct transfer *, struct status, int outcome);
    uint64_t operation;
};

void tagwire_pml_introduce(uint32_t job, uint32_t rank);
bool tagwire_pml_open(uint8_t address[TAGWIRE_ADDRESS_LEN]);
void tagwire_pml_close(void);
bool tagwire_pml_find_peer(uint64_t process, uint32_t *peer);
int tagwire_pml_add_peer(uint64_t process, const uint8_t *address, size_t len, uint32_t *peer);
int tagwire_pml_fail(const char *cause);

int tagwire_pml_send_short(struct route to, int tag, int rank, const void *start, size_t len);
int tagwire_pml_start_short(struct route to, int tag, int rank, const void *start, size_t len);
void tagwire_pml_send(struct route to, int tag, int rank, struct transfer *, bool synchronous);
int tagwire_pml_receive(struct route from, int tag, struct transfer *);
bool tagwire_pml_receive_ahead(struct route from, int tag, void *start, size_t len, struct status *);
void tagwire_pml_receive_awaited(struct route from, int tag, struct transfer *);
void tagwire_pml_receive_claimed(uint64_t claim, struct transfer *);
bool tagwire_pml_probe_ahead(struct route from, int tag, struct status *);
int tagwire_pml_probe(struct route from, int tag, struct status *, uint64_t *claim);
void tagwire_pml_cancel(struct transfer *);
void tagwire_pml_discard_all(uint32_t communicator);
void tagwire_pml_count_buffered(intptr_t change);

int tagwire_pml_progress(void);
void tagwire_pml_wait(const atomic_bool *has_ended);

size_t tagwire_ompi_pack(struct opal_convertor_t *, void *start, size_t len);
void tagwire_ompi_unpack(struct opal_convertor_t *, void *start, size_t len);
int tagwire_ompi_error_code(const char *cause);

#pragma GCC visibility pop
