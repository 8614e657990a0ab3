/*
 * The agent runs inside the program, with no library and no data of its own but what layout.h
 * shows. It has its own stack, and every signal is blocked meanwhile.
 */
#pragma once
#define _GNU_SOURCE
#include <errno.h>
#include <signal.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <sys/syscall.h>

#include "layout.h"

#pragma GCC visibility push(hidden)

#define SIGNALS 64
#define MAILBOXES 128
#define MOST_TRUSTED 512
#define MOST_FILES 64
#define NO_RUN UINT32_MAX

/* The program's state, where registers do not hold it. */
struct state {
    uint64_t rax, rcx, rdx, rbp, rsi, rdi, r11, unused;
    uint64_t target, source, resume, mask, flags, rsp;
    uint64_t rbx, r8, r9, r10, r12, r13, r14, r15;
};

struct thread {
    union {
        struct state state;
        uint8_t slots[COUNTING_MIXER];
    };
    uint64_t mixer, counters;
    void (*miss)(void), (*go_to)(void), (*gate)(void);
    struct thread *self;
    uint64_t frees_area;
    uint64_t located_at; /* the TSC when it last asked where a signal had found it */
    uint8_t gates[256];
};

_Static_assert(offsetof(struct state, r11) == SLOT_R11, "the translator's slots");
_Static_assert(offsetof(struct state, target) == COUNTING_TARGET, "the translator's slots");
_Static_assert(offsetof(struct state, rbx) == SLOT_OTHERS, "layout.h");
_Static_assert(offsetof(struct thread, self) == SLOT_SELF, "layout.h");
_Static_assert(offsetof(struct thread, gates) == COUNTING_GATES, "the translator's slots");

/* The rest mirrors memory.py, which explains it. */
struct setup {
    uint64_t entry, function, calls;
    uint64_t tid_address, clears_tid;
    int32_t orders, reports, memory, caller;
    uint32_t is_native, is_for_afl, asks_for_marks;
    uint32_t rewound_count, covered_count;
};

enum question { TRANSLATE, LOCATE, DISTRUST, CONFINE, KILL, TIDY, MARK };
enum answer { TRANSLATED, FAULTS, UNTRANSLATABLE };

struct mailbox {
    enum { FREE, CLAIMED, ASKED, ANSWERED } state;
    uint16_t question, unused;
    uint64_t tid, words[2];
};

struct control {
    struct setup setup;
    uint32_t doorbell, released, is_lost, is_untidy;
    uint32_t server, recorded, order, translating;
    uint64_t progress, reported_to;
    uint32_t child, zero;
    uint64_t helped_ns, trusted_count;
    uint8_t states[MAILBOXES]; /* whether each has been asked */
    struct mailbox mailboxes[MAILBOXES];
    struct {
        uint64_t start, end;
    } trusted[MOST_TRUSTED];
    struct {
        int64_t descriptor, offset;
    } rewound[MOST_FILES];
    struct {
        uint64_t device, inode;
    } covered[MOST_FILES];
};

struct process {
    struct setup setup; /* a copy, so that most runs never touch the control pages */
    bool is_native;     /* whether it has given up running translated code */
    bool is_confined;   /* by a seccomp filter */
    int32_t pid;        /* of a persistent child, */
    uint64_t calls;     /* and how many it has made */
    uint64_t handlers[SIGNALS + 1];
};

static volatile struct control *const control = (void *)CONTROL;
static struct process *const process = (void *)(PRIVATE + AREA_STACK + sizeof(struct thread));

_Static_assert(AREA_STACK + sizeof(struct thread) + sizeof *process <= AREA_BYTES, "layout.h");

static inline long system_call(long number, long a, long b, long c, long d, long e, long f)
{
    register long r10 __asm__("r10") = d, r8 __asm__("r8") = e, r9 __asm__("r9") = f;

    __asm__ volatile("syscall"
                     : "+a"(number)
                     : "D"(a), "S"(b), "d"(c), "r"(r10), "r"(r8), "r"(r9)
                     : "rcx", "r11", "memory");
    return number;
}

/* SYS(name, arguments...) gives the result, or minus the error. */
#define SYS(...) SYS_PADDED(__VA_ARGS__, 0, 0, 0, 0, 0, 0, 0)
#define SYS_PADDED(name, a, b, c, d, e, f, ...) \
    system_call(SYS_##name, (long)(a), (long)(b), (long)(c), (long)(d), (long)(e), (long)(f))

static inline void copy(void *to, const void *from, size_t size)
{
    __asm__ volatile("rep movsb" : "+D"(to), "+S"(from), "+c"(size) : : "memory");
}

static inline _Noreturn void quit(void)
{
    for (;;)
        SYS(exit_group, 0);
}

static inline bool is_ours(uint64_t address)
{
    return HOME <= address && address < INPUT;
}

/* entries.S. The first two are the ways to leave: to the target's translation, or to the target. */
void look_up(void), jump(void);
void miss(void), go_to(void), gate(void), signalled(void), returned(void);
long clone_into(struct thread *child, long number);
_Noreturn void return_from_signal(uint64_t rsp);
_Noreturn void unmap_and_exit(uint64_t area, long status);
_Noreturn void call_and_exit(uint64_t data, uint64_t size, uint64_t function, uint64_t rsp);

/* agent.c */
void set_up(struct thread *thread);
void go_on_at(struct state *state, uint64_t ip);
void give_up(void);

/* asking.c. `words` are the question's arguments, and then its answer. */
void ask(enum question question, uint64_t words[2]);
void await_release(void);

/* reporting.c */
void take_order(void), start_run(void), end_run(void);
bool report_return(void); /* of a persistent function. False if its child has lost the pipe. */
int await_child(int32_t pid);
void report_end(int32_t pid, int status);

/* serving.c. Both return in a child, with the state in which it is to run. */
void serve(struct state *state);
void call_again(struct state *state);

/* signals.c */
struct action {
    uint64_t handler, flags, restorer, mask;
};

void wrap_handlers(void), unwrap_handlers(void);
long set_action(int number, const struct action *action, struct action *old, size_t size);
_Noreturn void end_handler(struct state *state);

/* system_calls.c */
void open_gates(struct thread *thread);
void take_system_call(struct thread *thread);
