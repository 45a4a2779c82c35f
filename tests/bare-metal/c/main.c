/* An image in freestanding C. It calls the `peer=` that ends its command line, and exchanges the
 * messages of ../src/exchange.rs with it. It starts through the same boot.s and link.ld. */

#include <tagwire.h>

#define LONGEST (4u << 20)
#define HELLO (1ull << 32)
#define DONE (3ull << 32)
#define HPET ((volatile uint32_t *)0xfed00000)

static uint8_t heap[1 << 20], buffer[LONGEST];
static tagwire_endpoint *endpoint;

static void write_port(uint16_t port, uint8_t byte) {
    __asm__ volatile("outb %0, %1" : : "a"(byte), "d"(port));
}

static void say(const char *line) {
    while (*line)
        write_port(0x3f8, (uint8_t)*line++);
    write_port(0x3f8, '\n');
}

static void fatal(const char *message) {
    say(message);
    write_port(0xf4, 1);
}

static void require(int holds, const char *what) {
    char last_error[200];
    if (holds)
        return;
    tagwire_explain(last_error, sizeof last_error);
    say(what);
    fatal(last_error);
}

#define CHECK(condition) require(condition, "failed: " #condition)
#define OK(call) require((call) == TAGWIRE_STATUS_OK, "failed: " #call)

/* The HPET's low word, extended: it is read far more often than it wraps round. */
static uint64_t now(void) {
    static uint64_t ticks;
    ticks += (uint32_t)(HPET[0xf0 / 4] - (uint32_t)ticks);
    return ticks * (HPET[0x04 / 4] / 1000000);
}

static void start(void) {
    static tagwire_machine machine = {
        .memory = heap, .memory_len = sizeof heap, .now = now, .fatal = fatal};
    CHECK(tagwire_start(&machine) == TAGWIRE_STATUS_INVALID); /* It has no seed yet. */
    for (size_t at = 0; at < sizeof machine.seed; at++) {
        unsigned word;
        while (!__builtin_ia32_rdrand32_step(&word)) {}
        machine.seed[at] = (uint8_t)word;
    }
    HPET[0x10 / 4] = 1;
    OK(tagwire_start(&machine));
}

static tagwire_completion wait_for(uint64_t context) {
    tagwire_completion completion;
    while (tagwire_progress(endpoint, &completion, 1) == 0) {}
    CHECK(completion.context == context);
    return completion;
}

static void send(uint32_t peer, uint64_t tag, const void *bytes, size_t len) {
    OK(tagwire_send(endpoint, peer, tag, bytes, len, 1));
    OK(wait_for(1).status);
}

static uint8_t pattern(size_t len, uint64_t seed, size_t at) {
    uint64_t word = ((seed << 48 | len << 24 | seed) + at / 8) * 0x9e3779b97f4a7c15;
    return (uint8_t)(word >> at % 8 * 8);
}

static void exchange(uint32_t peer) {
    static const size_t lengths[] = {0, 1, 8, 57, 1500, 4097, 32768, 100003, 1 << 20, LONGEST};
    const uint32_t one_round_of_messages[] = {1, 0};
    send(peer, HELLO, one_round_of_messages, sizeof one_round_of_messages);
    for (size_t step = 0; step < sizeof lengths / sizeof *lengths; step++) {
        size_t len = lengths[step];
        for (size_t at = 0; at < len; at++)
            buffer[at] = pattern(len, 1, at);
        send(peer, len, buffer, len);

        OK(tagwire_recv(endpoint, TAGWIRE_ANY_PEER, 0, UINT64_MAX, buffer, LONGEST, 2));
        tagwire_completion got = wait_for(2);
        OK(got.status);
        CHECK(got.peer == peer && got.tag == len && got.len == len);
        for (size_t at = 0; at < len; at++)
            CHECK(buffer[at] == pattern(len, 2, at));
    }
    send(peer, DONE, NULL, 0);
}

static void make_mistakes(const tagwire_cards *cards) {
    tagwire_endpoint *other;
    char address[TAGWIRE_ADDRESS_SIZE];
    uint32_t me;
    CHECK(tagwire_open(cards, "", &other) == TAGWIRE_STATUS_INVALID);
    CHECK(tagwire_open(&(tagwire_cards){0}, "TAGWIRE_NO=1", &other) == TAGWIRE_STATUS_INVALID);
    CHECK(tagwire_connect(endpoint, "nonsense", &me) == TAGWIRE_STATUS_INVALID);
    CHECK(tagwire_send(endpoint, 99, 0, "", 0, 0) == TAGWIRE_STATUS_INVALID);
    CHECK(tagwire_send(endpoint, TAGWIRE_ANY_PEER, 0, "", 0, 0) == TAGWIRE_STATUS_INVALID);
    CHECK(tagwire_recv(endpoint, 99, 0, 0, buffer, 1, 0) == TAGWIRE_STATUS_INVALID);
    CHECK(tagwire_recv(endpoint, TAGWIRE_ANY_PEER, 0, 0, NULL, 1, 0) == TAGWIRE_STATUS_INVALID);
    CHECK(tagwire_address(endpoint, address, 8) == TAGWIRE_STATUS_INVALID && address[7] == 0);

    OK(tagwire_address(endpoint, address, sizeof address));
    OK(tagwire_connect(endpoint, address, &me));
    send(me, 5, "long", 4);
    OK(tagwire_recv(endpoint, me, 5, 0, buffer, 2, 3));
    tagwire_completion got = wait_for(3);
    CHECK(got.status == TAGWIRE_STATUS_TRUNCATED && got.len == 4);
    CHECK(buffer[1] == 'o' && buffer[2] == 0);
}

static const char *after(const char *text, const char *key) {
    for (; *text; text++)
        for (size_t at = 0; text[at] == key[at]; at++)
            if (!key[at + 1])
                return text + at + 1;
    return NULL;
}

void main(const char *command_line) {
    const tagwire_cards cards = {.pci = 0xb0000000};
    uint32_t peer;
    start();
    OK(tagwire_open(&cards, command_line, &endpoint));
    make_mistakes(&cards);
    OK(tagwire_close(endpoint));

    OK(tagwire_open(&cards, command_line, &endpoint));
    OK(tagwire_connect(endpoint, after(command_line, "peer="), &peer));
    exchange(peer);
    OK(tagwire_close(endpoint));
    write_port(0xf4, 16);
}
