"""Seeded random programs. Each prints all its registers, so that any slip shows."""

import random

REGISTERS = ["rax", "rbx", "rcx", "rdx", "rsi", "rdi", "rbp", "r8", "r10", "r11", "r12", "r13"]
CONDITIONS = [
    "o",
    "no",
    "b",
    "ae",
    "e",
    "ne",
    "be",
    "a",
    "s",
    "ns",
    "p",
    "np",
    "l",
    "ge",
    "le",
    "g",
]
FUNCTIONS, BLOCKS = 5, 6


def program(seed, *, rounds=3, writable=False):
    """Assembly source. Loops are counted and calls go downwards, so it always ends."""
    choose = random.Random(seed)
    lines = ['.section .code, "awx"' if writable else ".text", ".globl _start", "_start:"]
    lines += [f"movabs ${choose.getrandbits(64)}, %{register}" for register in REGISTERS]
    lines += ["cmp %rax, %rbx", "again: call f0", "decq rounds(%rip)", "jnz again"]
    lines += [f"push %{register}" for register in REGISTERS]
    lines += ["mov %rsp, %rsi", f"mov ${8 * len(REGISTERS)}, %edx", "mov $1, %edi", "mov $1, %eax"]
    lines += ["syscall", "xor %edi, %edi", "mov $231, %eax", "syscall"]
    for function in range(FUNCTIONS):
        lines.append(f"f{function}:")
        for block in range(BLOCKS):
            lines += [_computation(choose) for _ in range(choose.randrange(5))]
            label = f"f{function}_{choose.randrange(block, min(block + 2, BLOCKS))}"
            lines += [_transfer(choose, function, label), f"f{function}_{block}:"]
        lines.append("ret")
    lines.append(".balign 4096")
    for function in range(FUNCTIONS):
        prefix = choose.choice(["", "bnd", "endbr64;", "endbr64; bnd"])
        lines.append(f"stub{function}: {prefix} jmp *slot{function}(%rip)")
    lines += [".data", f"rounds: .quad {rounds}", "cell: .quad 1", "slot: .quad 0"]
    lines += [f"slot{function}: .quad f{function}" for function in range(FUNCTIONS)]
    return "\n".join([*lines, '.section .note.GNU-stack, "", @progbits', ""])


def _computation(choose):
    # The translator has a use of its own for r11.
    one, other = (f"%{register}" for register in choose.sample([*REGISTERS, "r11", "r11"], 2))
    operation = choose.choice(["add", "adc", "sub", "sbb"])  # they define every flag
    return choose.choice(
        [
            f"{operation} {one}, {other}",
            f"{operation} cell(%rip), {one}",
            f"{operation} {one}, cell(%rip)",
            f"cmov{choose.choice(CONDITIONS)} cell(%rip), {one}",
            f"lea cell(%rip), %r9; lea (%r9,{one},2), {other}",
            f"mov {one}, -24(%rsp); jmp 1f; 1: mov -24(%rsp), {other}",
            f"bswap {one}",
            f"xchg {one}, {other}",
        ]
    )


def _transfer(choose, function, label):
    jumps = [f"j{choose.choice(CONDITIONS)} {label}" for _ in range(4)]
    jumps += [
        f"loop 1f; jmp 2f; 1: jmp {label}; 2:",
        f"lea {label}(%rip), %r9; jmp *%r9",
        f"lea {label}(%rip), %r11; jmp *%r11",
        f"lea {label}(%rip), %r9; push %r9; ret",
        "mov %rax, %r14; mov $24, %eax; syscall; mov %r14, %r11",  # sched_yield
    ]
    body = f"{_computation(choose)}; j{choose.choice(CONDITIONS)} 9f" * choose.randrange(2)
    body += f"; {_computation(choose)}"
    loops = [
        f"8: {body}; dec %r15d; jnz 8b",
        f"8: dec %r15d; jz 9f; {body}; jmp 8b",
        f"jmp 7f; 8: {body}; 7: dec %r15d; jnz 8b",
        f"8: dec %r15d; jz 9f; loop 6f; 6: jp 8b; {body}; jmp 8b",
    ]
    jumps += [f"mov ${choose.randrange(1, 12)}, %r15d; {loop}; 9:" for loop in loops]
    if function + 1 < FUNCTIONS:
        callee = choose.randrange(function + 1, FUNCTIONS)
        jumps += [f"call f{callee}", f"call stub{callee}"] * 2
        jumps += [
            f"movq $f{callee}, slot(%rip); call *slot(%rip)",
            f"mov $slot{callee}, %r11d; call *(%r11)",
            f"push ${label}; jmp stub{callee}",
        ]
    transfer = choose.choice(jumps)
    behind = f"lea 4f(%rip), %r9; jmp *%r9; 3: {transfer}; jmp 5f; 4: jmp 3b; 5:"
    return choose.choice([transfer, transfer, behind])
