/* Asks gdb to run a script of each kind, and then crashes under an odd name. */
#include <sys/prctl.h>

__asm__(".pushsection .debug_gdb_scripts, \"MS\", @progbits, 1\n"
        ".asciz \"\\4inline\\nopen('ran-inline', 'w')\\n\"\n"
        ".asciz \"\\1named.py\"\n"
        ".popsection");

void odd(void) __asm__("\"$(touch ran-symbol); shell touch ran-symbol\"");

void odd(void)
{
    *(volatile int *)8 = 0;
}

int main(void)
{
    prctl(PR_SET_NAME, "\33]0;x\a\n#$}*");
    odd();
}
