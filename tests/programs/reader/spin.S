# The least that makes an ELF file, of either width.
    .globl _start
_start:
    jmp _start
