/* A main that passes on the file that is named, or else standard input. */
#pragma once
#include <fcntl.h>
#include <stdint.h>
#include <unistd.h>

__attribute__((noinline)) int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);

#ifndef NO_MAIN
int main(int argc, char **argv)
{
    uint8_t data[4096];
    ssize_t size = read(argc > 1 ? open(argv[1], O_RDONLY) : 0, data, sizeof data);

    return size < 0 ? 2 : LLVMFuzzerTestOneInput(data, size);
}
#endif
