/* Ways to die, and to come close. Each case prints the address that it will fault at, if any. */
#include "cases.h"

#include <linux/filter.h>
#include <linux/seccomp.h>
#include <sys/prctl.h>
#include <sys/resource.h>

#define WILD ((int *)0x1238)

static sigjmp_buf way_back;
static pthread_barrier_t all_started;
__thread int own_number;
char *kept, *secret, *large, *untouched;
int counter = 7;

static void *shown(void *address)
{
    printf("%p\n", address);
    fflush(stdout);
    return address;
}

static void *new_pages(size_t size, int prot)
{
    return mmap(NULL, size, prot, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
}

static void on_fault(void (*handler)(int), int flags)
{
    static char other_stack[1 << 16];
    struct sigaction action = {.sa_handler = handler, .sa_flags = flags};

    sigaltstack(&(stack_t){.ss_sp = other_stack, .ss_size = sizeof(other_stack)}, NULL);
    sigaction(SIGSEGV, &action, NULL);
}

__attribute__((noinline)) static void store(void)
{
    __asm__ volatile("movl %1, 8(%0)" : : "D"((char *)shown(WILD) - 8), "S"(42) : "memory");
}

static void null_load(void)
{
    shown((void *)16);
    __asm__ volatile("mov 16(%0), %%eax" : : "r"(0L) : "eax");
}

static void read_only(void)
{
    *(volatile char *)shown(new_pages(4096, PROT_READ)) = 1;
}

static void wild_call(void)
{
    ((void (*)(void))shown((void *)0x41414141))();
}

static void call_to_data(void)
{
    ((void (*)(void))shown(&counter))();
}

static void not_canonical(void)
{
    __asm__ volatile("movl $1, 8(%0)" : : "D"(0xdeadbeefdeadbeef));
}

static void past_a_file(void)
{
    *(volatile char *)shown(mmap(NULL, 4096, PROT_WRITE, MAP_SHARED, fileno(tmpfile()), 0)) = 1;
}

static void division(void)
{
    void *at;

    __asm__("lea 71f(%%rip), %0" : "=r"(at));
    shown(at);
    __asm__ volatile("71: divl %0" : : "c"(0) : "eax", "edx");
}

__attribute__((noinline)) static int recurse(int depth)
{
    volatile char frame[3000] = {0};

    return depth < 0 ? 0 : recurse(depth + 1) + frame[1];
}

static void overflow(void)
{
    setrlimit(RLIMIT_STACK, &(struct rlimit){1 << 18, 1 << 18});
    recurse(0);
}

static void forbidden_call(void)
{
    struct sock_filter rules[] = {
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, 0),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_getppid, 0, 1),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_KILL_PROCESS),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
    };

    prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0);
    prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &(struct sock_fprog){4, rules});
    getppid();
}

static void sent_by_a_child(void)
{
    if (!fork())
        _exit(kill(getppid(), SIGSEGV));
    for (;;)
        pause();
}

static void raise_again(int number)
{
    signal(number, SIG_DFL);
    raise(number);
}

static void fault_again(int number)
{
    signal(number, SIG_DFL);
}

static void give_up(int number)
{
    (void)number;
    abort();
}

static void leave(int number)
{
    _exit(number);
}

static void jump_back(int number)
{
    siglongjmp(way_back, number);
}

static void probe_and_give_up(int number) /* as a JVM does, while it writes its report */
{
    static volatile int probes;

    if (probes)
        siglongjmp(way_back, number);
    for (probes = 1; probes < 50; probes++)
        if (!sigsetjmp(way_back, 1))
            __asm__ volatile("movl $1, (%0)" : : "r"(8L));
    churn(1, 200000);
    abort();
}

#define HANDLED(name, handler, flags, fault) \
    static void name(void)                   \
    {                                        \
        on_fault(handler, flags);            \
        fault();                             \
    }

HANDLED(raised_at_once, raise_again, SA_NODEFER, store)
HANDLED(raised_on_return, raise_again, 0, store)
HANDLED(faulted_again, fault_again, 0, store)
HANDLED(aborted_in_handler, give_up, 0, store)
HANDLED(exited_in_handler, leave, SA_ONSTACK | SA_NODEFER, store)
HANDLED(probed_in_handler, probe_and_give_up, SA_ONSTACK | SA_NODEFER, store)
HANDLED(overflow_reported, give_up, SA_ONSTACK, overflow)
HANDLED(overflow_with_no_stack, give_up, 0, overflow)

static void survive(void)
{
    on_fault(jump_back, 0);
    if (!sigsetjmp(way_back, 1))
        __asm__ volatile("movl $1, (%0)" : : "r"(WILD));
}

static void survived(void)
{
    survive();
    exit(3);
}

static void survived_then_aborted(void) /* below the old signal frame, which is still whole */
{
    survive();
    __asm__ volatile("sub $0x10000, %rsp");
    abort();
}

static void *wait_for_ever(void *number)
{
    own_number = (long)number;
    pthread_barrier_wait(&all_started);
    for (;;)
        pause();
    return NULL;
}

static void *store_with_vectors(void *unused)
{
    static const long lanes[] = {11, 22, 33, 44};

    own_number = 99;
    pthread_barrier_wait(&all_started);
    shown(WILD);
    __asm__ volatile("vmovdqu %0, %%ymm9; movl $1, (%1)" : : "m"(lanes), "r"(WILD));
    return unused;
}

static void in_a_thread(void)
{
    pthread_t thread;

    counter++;
    kept = strdup("on the heap");
    secret = strcpy(new_pages(4096, PROT_READ | PROT_WRITE), "hidden");
    madvise(secret, 4096, MADV_DONTDUMP);
    untouched = new_pages(8L << 30, PROT_READ | PROT_WRITE);
    untouched[4L << 30] = 5;
    large = memset(malloc(12 << 20), 9, 12 << 20);
    pthread_barrier_init(&all_started, NULL, 3);
    pthread_create(&thread, NULL, wait_for_ever, (void *)2);
    pthread_create(&thread, NULL, store_with_vectors, NULL);
    wait_for_ever((void *)1);
}

static void in_children(void)
{
    void (*ends[])(void) = {store, survived, abort};

    for (int i = 0; i < 3; i++) {
        if (!fork())
            ends[i]();
        wait(NULL);
    }
}

static void after_its_children(void)
{
    in_children();
    null_load();
}

static void as_its_child_did(void)
{
    in_children();
    raise(SIGSEGV);
}

static void when_told(void)
{
    shown(NULL);
    getchar();
    store();
}

struct node {
    struct node *next;
    int *count;
};

__attribute__((noinline)) static void drop(struct node *node)
{
    free(node);
    __asm__ volatile("");
}

static void use_after_free(void)
{
    struct node *volatile node = shown(malloc(1 << 20));

    drop(malloc(8));
    drop(node);
    ++*node->count;
}

static void double_free(void)
{
    struct node *volatile node = shown(malloc(16));

    drop(node);
    drop(node);
}

static void *store_together(void *address)
{
    pthread_barrier_wait(&all_started);
    *(volatile int *)address = 1;
    return NULL;
}

static void all_at_once(void)
{
    pthread_t thread;

    pthread_barrier_init(&all_started, NULL, 8);
    for (int i = 0; i < 8; i++)
        pthread_create(&thread, NULL, store_together, WILD + i);
    pause();
}

MAIN(CASE(double_free), CASE(all_at_once), CASE(store), CASE(null_load), CASE(read_only),
     CASE(wild_call), CASE(call_to_data), CASE(not_canonical), CASE(past_a_file), CASE(division),
     CASE(overflow), CASE(abort), CASE(forbidden_call), CASE(sent_by_a_child), CASE(raised_at_once),
     CASE(raised_on_return), CASE(faulted_again), CASE(aborted_in_handler), CASE(exited_in_handler),
     CASE(probed_in_handler), CASE(overflow_reported), CASE(overflow_with_no_stack), CASE(survived),
     CASE(survived_then_aborted), CASE(in_a_thread), CASE(in_children), CASE(after_its_children),
     CASE(as_its_child_did), CASE(when_told), CASE(use_after_free))
