/* tagwire for images without an operating system. Link with libtagwire_bare_c.a. */

#ifndef TAGWIRE_H
#define TAGWIRE_H

/* Generated from the Rust source by `make bare-header`. */

#include <stddef.h>
#include <stdint.h>

// In place of a peer: any of them.
#define TAGWIRE_ANY_PEER 4294967295

// Room for the text of the address, with its closing zero.
#define TAGWIRE_ADDRESS_SIZE 256

// How a call or an operation ended. `tagwire_explain` says more about any but the first.
typedef enum {
  // It worked.
  TAGWIRE_STATUS_OK,
  // An argument, a setting or an address is not acceptable.
  TAGWIRE_STATUS_INVALID,
  // The heap is full, or a budget was reached. The endpoint still works.
  TAGWIRE_STATUS_NO_ROOM,
  // The message was longer than the buffer, which holds its start.
  TAGWIRE_STATUS_TRUNCATED,
  // A deadline passed.
  TAGWIRE_STATUS_TIMED_OUT,
  // No route leads to the peer, or it turned us down.
  TAGWIRE_STATUS_UNREACHABLE,
  // The peer closed, died or broke the protocol.
  TAGWIRE_STATUS_PEER_GONE,
  // Something else, such as a card that is missing.
  TAGWIRE_STATUS_FAILED,
} tagwire_status;

// One party to a job. Only one thread at a time may use it.
typedef struct tagwire_endpoint tagwire_endpoint;

// Where an endpoint's ways out are. What is zero is not used.
typedef struct {
  // The physical address of PCI configuration space (ECAM), to use the ivshmem and virtio-net
  // cards of bus 0. One endpoint at a time can have them.
  uint64_t pci;
  // An ivshmem region that the image has found and mapped by itself.
  void *ivshmem;
  // Its length.
  size_t ivshmem_len;
} tagwire_cards;

// The end of a send or a receive, whose buffer is then the caller's again.
typedef struct {
  // What the operation was started with.
  uint64_t context;
  // The tag of the message.
  uint64_t tag;
  // The length of the message as sent.
  uint64_t len;
  // The other side, which is known from here on even if it was never connected to.
  uint32_t peer;
  // How it ended.
  tagwire_status status;
} tagwire_completion;

// All that tagwire needs to know of the machine under it.
typedef struct {
  // The library's heap, from which cards get their memory too. 1 MiB serves two ranks.
  void *memory;
  // Its length.
  size_t memory_len;
  // Bits that no one can predict, and that differ with each boot and between machines.
  uint8_t seed[16];
  // Nanoseconds on a clock that never goes back.
  uint64_t (*now)(void);
  // The address at which cards reach a byte of `memory`. Null if it is the byte's own.
  uint64_t (*to_physical)(const void *place);
  // Maps a card's memory for good, or returns null. Null if it is at its physical address.
  void *(*map)(uint64_t address, size_t len);
  // Called between the polls of a long wait. It may be null.
  void (*relax)(void);
  // Reports a bug in the library, and should not return. It may be null.
  void (*fatal)(const char *message);
} tagwire_machine;

#ifdef __cplusplus
extern "C" {
#endif // __cplusplus

// Opens an endpoint. Of the words in `settings`, those like `TAGWIRE_NAME=VALUE` count.
//
// # Safety
// The cards are as described, and nothing else uses them.
tagwire_status tagwire_open(const tagwire_cards *cards,
                            const char *settings,
                            tagwire_endpoint **endpoint);

// Writes the text that peers need in order to connect. It holds a secret.
//
// # Safety
// `text` has `size` bytes.
tagwire_status tagwire_address(const tagwire_endpoint *endpoint, char *text, size_t size);

// Connects to the endpoint at `address`, waits for its answer, and gives its number.
//
// # Safety
// `address` is a string.
tagwire_status tagwire_connect(tagwire_endpoint *endpoint, const char *address, uint32_t *peer);

// Starts to send a message. Unless this fails, a completion follows.
//
// # Safety
// The buffer stays as it is until then.
tagwire_status tagwire_send(tagwire_endpoint *endpoint,
                            uint32_t peer,
                            uint64_t tag,
                            const void *buffer,
                            size_t len,
                            uint64_t context);

// Starts to receive a message from `peer`, which may be `TAGWIRE_ANY_PEER`, whose tag equals `tag`
// but for the bits of `ignore`. Unless this fails, a completion follows.
//
// # Safety
// The buffer is left alone until then.
tagwire_status tagwire_recv(tagwire_endpoint *endpoint,
                            uint32_t peer,
                            uint64_t tag,
                            uint64_t ignore,
                            void *buffer,
                            size_t len,
                            uint64_t context);

// Moves every operation along without waiting, stores up to `most` completions, and returns how
// many. One that has failed is the last, so that `tagwire_explain` speaks of it.
//
// # Safety
// `completions` has room for `most`.
size_t tagwire_progress(tagwire_endpoint *endpoint, tagwire_completion *completions, size_t most);

// Waits for pending sends, up to `TAGWIRE_CLOSE_TIMEOUT`, and frees the endpoint even if that
// fails. All buffers are then the caller's again.
//
// # Safety
// The endpoint is not used again.
tagwire_status tagwire_close(tagwire_endpoint *endpoint);

// Makes this the machine of the image. Call it once, before all else.
//
// # Safety
// The machine is as described, and its memory is the library's for good. If a card is used, that
// memory is contiguous as cards see it too, and coherent with them.
tagwire_status tagwire_start(const tagwire_machine *machine);

// Says why the last call or completion that failed did so, on whichever endpoint. The text is
// cut to fit.
//
// # Safety
// `text` has `size` bytes.
void tagwire_explain(char *text, size_t size);

#ifdef __cplusplus
}  // extern "C"
#endif  // __cplusplus

#endif  /* TAGWIRE_H */
