/* Waits for the file that it is given, and exits with 7. Its grandchild then prints its own id,
 * waits for input, and calls `serve` ten times. */
#include <poll.h>
#include <stdio.h>
#include <unistd.h>

__attribute__((noipa)) void serve(void)
{
}

int main(__attribute__((unused)) int argc, char **argv)
{
    int parents[2];
    char byte;

    alarm(60);
    while (access(argv[1], F_OK))
        usleep(1000);
    if (pipe(parents) || fork())
        return 7;
    if (daemon(1, 1) || close(parents[1]) || read(parents[0], &byte, 1))
        return 1;
    dprintf(1, "%d\n", getpid());
    poll(&(struct pollfd){.fd = 0, .events = POLLIN}, 1, -1);
    for (int i = 0; i < 10; i++)
        serve();
}
