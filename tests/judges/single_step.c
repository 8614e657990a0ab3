/*
 * single_step OUTPUT PROGRAM...: writes the address of each instruction that the program runs.
 * It shares nothing with ptcap, and knows of no threads or signals.
 */
#include <stdint.h>
#include <stdio.h>
#include <sys/ptrace.h>
#include <sys/user.h>
#include <sys/wait.h>
#include <unistd.h>

int main(int argc, char **argv)
{
    pid_t child = argc > 2 ? fork() : -1;
    struct user_regs_struct regs;
    uint64_t last = 0;
    FILE *output;
    int status;

    if (!child) {
        ptrace(PTRACE_TRACEME, 0, 0, 0);
        execv(argv[2], argv + 2);
        _exit(127);
    }
    if (child < 0 || !(output = fopen(argv[1], "wb")))
        return 125;
    while (waitpid(child, &status, 0) == child && WIFSTOPPED(status)) {
        ptrace(PTRACE_GETREGS, child, 0, &regs);
        if (regs.rip != last) /* a repeated instruction counts once */
            fwrite(&regs.rip, sizeof regs.rip, 1, output);
        last = regs.rip;
        ptrace(PTRACE_SINGLESTEP, child, 0, 0);
    }
    return fclose(output) ? 125 : WEXITSTATUS(status);
}
