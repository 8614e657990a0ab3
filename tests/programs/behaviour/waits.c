/* Blocked calls, under a rain of signals that the program ignores. */
#include "cases.h"
#include <linux/aio_abi.h>
#include <sys/epoll.h>
#include <sys/prctl.h>
#include <sys/random.h>
#include <sys/sem.h>
#include <sys/sendfile.h>
#include <sys/socket.h>
#include <sys/uio.h>
#include <time.h>

#define TIMEOUT 100 /* ms. A call that starts it afresh at each signal never ends. */

static const struct timespec timeout = {0, TIMEOUT * 1000000};
static unsigned char sent[1 << 20], received[sizeof sent];
static struct iovec parts[] = {{sent, 1000}, {sent + 1000, 0}, {sent + 1000, sizeof sent - 1000}};
static int ends[2];
static double start;

static double now(void)
{
    struct timespec time;

    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * 1e3 + time.tv_nsec / 1e6;
}

static void rain(void)
{
    pid_t parent = getpid();

    if (!fork()) {
        prctl(PR_SET_PDEATHSIG, SIGKILL);
        close(1);
        while (getppid() == parent)
            kill(parent, SIGWINCH), usleep(5000);
        _exit(0);
    }
}

#define TIMES_OUT(call, result, error)                                         \
    (start = now(), errno = 0, CHECK((call) == result), CHECK(errno == error), \
     CHECK(now() - start >= TIMEOUT - 10))

static void timeouts(void)
{
    int poller = epoll_create(1), semaphores = semget(IPC_PRIVATE, 1, 0600);
    struct epoll_event event;
    struct io_event done;
    aio_context_t context = 0;
    sigset_t none;

    sigemptyset(&none);
    rain();
    TIMES_OUT(epoll_wait(poller, &event, 1, TIMEOUT), 0, 0);
    TIMES_OUT(epoll_pwait(poller, &event, 1, TIMEOUT, &none), 0, 0);
    TIMES_OUT(sigtimedwait(&none, NULL, &timeout), -1, EAGAIN);
    TIMES_OUT(semtimedop(semaphores, &(struct sembuf){0, -1, 0}, 1, &timeout), -1, EAGAIN);
    semctl(semaphores, 0, IPC_RMID);
    if (!syscall(SYS_io_setup, 1, &context)) {
        TIMES_OUT(syscall(SYS_io_getevents, context, 1, 1, &done, &timeout), 0, 0);
        TIMES_OUT(syscall(SYS_io_pgetevents, context, 1, 1, &done, &timeout, NULL), 0, 0);
    }
}

static void socket_timeouts(void)
{
    struct timeval limit = {0, TIMEOUT * 1000};

    CHECK(!socketpair(AF_UNIX, SOCK_STREAM, 0, ends));
    CHECK(!setsockopt(ends[0], SOL_SOCKET, SO_RCVTIMEO, &limit, sizeof limit));
    CHECK(!setsockopt(ends[0], SOL_SOCKET, SO_SNDTIMEO, &limit, sizeof limit));
    rain();
    TIMES_OUT(read(ends[0], received, 1), -1, EAGAIN);
    TIMES_OUT(recv(ends[0], received, 1, 0), -1, EAGAIN);
    while (send(ends[0], sent, 4096, MSG_DONTWAIT) > 0)
        continue;
    TIMES_OUT(write(ends[0], sent, 4096), -1, EAGAIN);
}

/* Starts a child that slowly reads `times` copies of `sent`, or writes them. */
static pid_t slow_peer(int times, int writes)
{
    for (size_t i = 0; i < sizeof sent; i++)
        sent[i] = i * i >> 7;
    CHECK(!socketpair(AF_UNIX, SOCK_STREAM, 0, ends));
    pid_t child = fork();

    if (child)
        return child;
    while (times--) {
        for (size_t at = 0; at < sizeof sent; at += 65536, usleep(3000))
            CHECK(65536 == (writes ? write(ends[1], sent + at, 65536)
                                   : recv(ends[1], received + at, 65536, MSG_WAITALL)));
        CHECK(writes || !memcmp(sent, received, sizeof sent));
    }
    _exit(0);
}

static void writes(void)
{
    struct msghdr message = {.msg_iov = parts, .msg_iovlen = 3};
    pid_t peer = slow_peer(5, 0);
    int file = memfd_create("sent", 0);

    CHECK(write(file, sent, sizeof sent) == sizeof sent);
    rain();
    CHECK(write(ends[0], sent, sizeof sent) == sizeof sent);
    CHECK(writev(ends[0], parts, 3) == sizeof sent);
    CHECK(send(ends[0], sent, sizeof sent, 0) == sizeof sent);
    CHECK(sendmsg(ends[0], &message, 0) == sizeof sent);
    CHECK(sendfile(ends[0], file, &(off_t){0}, sizeof sent) == sizeof sent);
    CHECK(!status_of(peer));
}

static void reads(void)
{
    struct iovec halves[] = {{received, 5}, {received + 5, sizeof received - 5}};
    struct msghdr message = {.msg_iov = halves, .msg_iovlen = 2};
    size_t size = 32 << 20;
    char *plenty = malloc(size);

    slow_peer(2, 1);
    rain();
    CHECK(recv(ends[0], received, sizeof sent, MSG_WAITALL) == sizeof sent);
    memset(received, 0, sizeof received);
    CHECK(recvmsg(ends[0], &message, MSG_WAITALL) == sizeof sent);
    CHECK(!memcmp(sent, received, sizeof sent));
    CHECK(read(open("/dev/zero", O_RDONLY), plenty, size) == (ssize_t)size);
    CHECK(getrandom(plenty, size, 0) == (ssize_t)size);
}

static void *take_signals(void *unused)
{
    for (;;)
        prctl(PR_GET_DUMPABLE), usleep(100); /* a call that stops it, and so has it look for one */
    return unused;
}

static void among_threads(void)
{
    pthread_t thread;

    CHECK(!pthread_create(&thread, NULL, take_signals, NULL));
    timeouts();
    writes();
}

HANDLER(do_nothing)
{
}

static void ended_by_a_handler(void)
{
    slow_peer(0, 0);
    handle(SIGALRM, do_nothing, 0);
    rain();
    every(50000);
    CHECK(epoll_wait(epoll_create(1), &(struct epoll_event){0}, 1, 100000) < 0 && errno == EINTR);
    ssize_t done = writev(ends[0], parts, 3);

    CHECK(done > 0 && done < (ssize_t)sizeof sent);
}

static void ended_by_job_control(void)
{
    pid_t child = fork();
    int status;

    if (!child)
        _exit(epoll_wait(epoll_create(1), &(struct epoll_event){0}, 1, -1) < 0 && errno == EINTR);
    do {
        usleep(20000);
        kill(child, SIGSTOP);
        status = status_of(child);
        kill(child, SIGCONT);
    } while (WIFSTOPPED(status));
    CHECK(WEXITSTATUS(status) == 1);
}

/* The rest are natively short, and must not be made whole. */
static void reader_goes_away(void)
{
    signal(SIGPIPE, SIG_IGN);
    CHECK(!pipe(ends));
    if (!fork())
        _exit(read(ends[0], received, 1) + usleep(20000));
    close(ends[0]);
    ssize_t done = write(ends[1], sent, sizeof sent);

    CHECK(done > 0 && done < (ssize_t)sizeof sent);
}

static void *shut_down(void *unused)
{
    CHECK(read(ends[1], received, 1) == 1);
    usleep(20000);
    shutdown(ends[0], SHUT_WR);
    return unused;
}

static void socket_is_shut_down(void)
{
    pthread_t thread;

    CHECK(!socketpair(AF_UNIX, SOCK_STREAM, 0, ends));
    CHECK(!pthread_create(&thread, NULL, shut_down, NULL));
    rain();
    ssize_t done = write(ends[0], sent, sizeof sent);

    CHECK(done > 0 && done < (ssize_t)sizeof sent);
}

static void file_into_its_own_pipe(void)
{
    int file = memfd_create("sent", 0);

    CHECK(!pipe(ends) && write(file, sent, sizeof sent) == sizeof sent);
    rain();
    for (int i = 0; i < 2000; i++) {
        ssize_t done = sendfile(ends[1], file, &(off_t){0}, sizeof sent);

        CHECK(done > 0 && read(ends[0], received, sizeof received) == done);
    }
}

static void descriptors_end_a_read(void)
{
    struct {
        struct cmsghdr header;
        int descriptors[2];
    } control = {{sizeof control, SOL_SOCKET, SCM_RIGHTS}, {1, 1}};
    struct iovec part = {received, 2};
    struct msghdr message = {NULL, 0, &part, 1, &control, sizeof control, 0};

    CHECK(!socketpair(AF_UNIX, SOCK_STREAM, 0, ends));
    if (!fork())
        _exit(usleep(30000) + sendmsg(ends[1], &message, 0));
    rain();
    part.iov_len = 100;
    CHECK(recvmsg(ends[0], &message, MSG_WAITALL) == 2);
}

static void several_messages(void)
{
    struct mmsghdr messages[2] = {0};

    CHECK(!socketpair(AF_UNIX, SOCK_DGRAM, 0, ends) && !send(ends[1], "", 0, 0));
    rain();
    printf("%d\n", recvmmsg(ends[0], messages, 2, 0, NULL));
}

static void long_wait(void)
{
    puts("waiting");
    fflush(stdout);
    epoll_wait(epoll_create(1), &(struct epoll_event){0}, 1, 1000000);
}

MAIN(CASE(timeouts), CASE(socket_timeouts), CASE(writes), CASE(reads), CASE(among_threads),
     CASE(ended_by_a_handler), CASE(ended_by_job_control), CASE(reader_goes_away),
     CASE(socket_is_shut_down), CASE(file_into_its_own_pipe), CASE(descriptors_end_a_read),
     CASE(several_messages), CASE(long_wait))
