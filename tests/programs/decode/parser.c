/* Takes a new branch for each further letter of "PT!" at the start of its input. */
#include <unistd.h>

int main(void)
{
    volatile char input[4] = {0};
    volatile int depth = 0;

    if (read(0, (char *)input, 3) < 0)
        return 9;
    if (input[0] == 'P') {
        depth++;
        if (input[1] == 'T') {
            depth++;
            if (input[2] == '!')
                depth++; /* line: deepest */
        }
    }
    return depth;
}
