// What `scenario-rank` needs of a C API. Its `api.rs` says what each call does.
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

// Null, or why a call failed.
typedef const char *fault;

struct channel {
    uint32_t peer, tag;
};

struct request;

struct adapter {
    fault (*open)(void);
    const char *(*address)(void);
    fault (*add_peer)(const char *address);
    fault (*prepare)(uint32_t peer);
    fault (*send)(struct channel, const void *, size_t);
    fault (*offer)(struct channel, const void *, size_t, bool *sent);
    fault (*isend)(struct channel, const void *, size_t, struct request **);
    fault (*irecv)(struct channel, void *, size_t, struct request **);
    bool (*is_done)(struct request *);
    void (*cancel)(struct request *);
    fault (*wait)(struct request *, size_t *len, bool *cancelled);
    fault (*probe)(struct channel, bool *found);
    void (*serve)(int milliseconds);
    fault (*close)(void);
};

// Returns from the calling function if `call` gives a fault.
#define TRY(call)                \
    do {                         \
        fault cause = (call);    \
        if (cause) return cause; \
    } while (0)
