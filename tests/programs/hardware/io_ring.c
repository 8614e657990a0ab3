/* Has a kernel thread that polls an io_uring, and works until its input ends. Exits with 7. */
#include <linux/io_uring.h>
#include <poll.h>
#include <sys/syscall.h>
#include <unistd.h>

__attribute__((noipa)) void work(void)
{
}

int main(void)
{
    struct io_uring_params params = {.flags = IORING_SETUP_SQPOLL};
    struct pollfd input = {.fd = 0, .events = POLLIN};

    if (syscall(SYS_io_uring_setup, 8, &params) < 0)
        return 1;
    if (write(1, "?\n", 2) != 2)
        return 2;
    while (poll(&input, 1, 5) <= 0)
        work();
    return 7;
}
