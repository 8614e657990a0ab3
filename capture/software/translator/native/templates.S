/*
 * The machine code that the translator adds, and what a thread's state means at each point of it.
 *
 * None of it uses the stack, and whatever changes the flags puts them back. Each
 * template is a transaction: a thread that stops inside one is taken back to the instruction's
 * start, or on to its end, as its `mark` says. This code is data here: it only runs as a copy.
 *
 * r11 holds the log's index, or each entry would wait for the store of the one before. The program
 * has it back only from an instruction that names it to the end of that block. A piece says which
 * it is, so the marks of a unit's templates leave it out.
 */
#include "../../output/native/log.h"
#include "layout.h"

    .intel_syntax noprefix
    .section .note.GNU-stack, "", @progbits
    .section .rodata

.macro public name
    .globl \name
    .hidden \name
\name:
.endm

/* The last mark also holds for any code that block.c puts after the template. */
.macro done name
    public \name\()_END
    nop
.endm

    .subsection 1
    .balign 4
    public marks
    .subsection 0
    public templates

/* struct mark: from here on the program is `at`, and these registers are in their slots. */
.macro mark at, unlog, saved:vararg
    .set .Lsaved, 0
    .ifnb \saved
    .irp name, \saved
    .set .Lsaved, .Lsaved | 1 << (\name / 8)
    .endr
    .endif
.Lmark\@:
    .subsection 1
    .short .Lmark\@ - templates
    .byte \at, \unlog
    .long .Lsaved
    .subsection 0
.endm

/* Stands for a number that the assembler in unit.c fills in. `hole` names the one just before. */
#define SOME 0x7fffffff
.macro hole name, size = 4
    .globl \name
    .hidden \name
    .set \name, . - \size
.endm

/* The entry counts from here on. */
.macro log_commit size
    lea r11, [r11 + \size]
    mov gs:[SLOT_INDEX], r11
.endm

/* The index is small, so its top byte is its sign. */
.macro if_log_full label
    movzx ecx, byte ptr gs:[SLOT_INDEX + 7]
    jrcxz \label
.endm

/* The same after an entry of one word, which cannot step over 0. At `label`, rcx is in r11. */
.macro if_log_just_full label, at
    mark \at, 0
    xchg rcx, r11
    mark \at, 0, RCX_IN_R11
    jrcxz \label
    xchg rcx, r11
    mark \at, 0
.endm

/*
 * Switched off, a link is a `mov r11d` that falls through, and leaves rcx in r11. One byte switches
 * it, under any thread. The link's name is at that byte, after a REX prefix that a `jmp` ignores.
 */
.macro link name
    mov r11d, SOME
    hole \name, 5
    xchg rcx, r11
.endm

.macro trap_from_unit name
    lea rcx, [rip]
    jmp [rip + SOME]
    hole \name
.endm

/* The program's own instructions, as they are. */
    public COPY
    mark AT_COPY, 0
    done COPY

/* Stands before an instruction that has been rewritten, and holds for all of it. */
    public START
    mark AT_START, 0
    done START

/* These enclose an instruction in which a register stands in for rip. */
.macro borrow name, register, slot
    public \name
    mark AT_START, 0
    mov gs:[\slot], \register
    mark AT_START, 0, \slot
    done \name
.endm
.macro give_back name, register, slot
    public \name
    mark AT_START, 0, \slot
    mov \register, gs:[\slot]
    done \name
.endm
    borrow BORROW_BP, rbp, SLOT_RBP
    borrow BORROW_SI, rsi, SLOT_RSI
    borrow BORROW_DI, rdi, SLOT_RDI
    borrow BORROW_CX, rcx, SLOT_RCX
    give_back GIVE_BACK_BP, rbp, SLOT_RBP
    give_back GIVE_BACK_SI, rsi, SLOT_RSI
    give_back GIVE_BACK_DI, rdi, SLOT_RDI

    public LEND_R11
    mark AT_START, 0
    mov r11, gs:[SLOT_R11]
    done LEND_R11

    public TAKE_R11
    mark AT_START, 0
    mov gs:[SLOT_R11], r11
    mark AT_START, 0, SLOT_R11
    mov r11, gs:[SLOT_INDEX]
    done TAKE_R11

/* Follows a LEND_R11 for an operand that is only read. It is never a piece of its own. */
    public RELOAD_R11
    mov r11, gs:[SLOT_INDEX]
    done RELOAD_R11

/* Leaves a block for another in the same unit. */
    public EXIT
    mark AT_START, 0
    mov dword ptr gs:[r11 + LOG_END], SOME
    hole EXIT_WORD
    log_commit NEAR_SIZE
    if_log_just_full 1f, AT_ARRIVED
    link EXIT_LINK
    mark AT_ARRIVED, 0, RCX_IN_R11
1:  trap_from_unit EXIT_TRAP
    done EXIT

/* Logs the rounds that the copies of a loop have made. AFTER_ROUNDS is the next piece. */
    public ROUNDS
    mark AT_START, 0
    mov dword ptr gs:[r11 + LOG_END], SOME
    hole ROUNDS_WORD
    log_commit NEAR_SIZE
    done ROUNDS

    public AFTER_ROUNDS
    if_log_just_full 1f, AT_START
    .byte 0xe9 /* jmp */
    .long SOME
    hole AFTER_ROUNDS_JUMP
    mark AT_START, 0, RCX_IN_R11
1:  trap_from_unit AFTER_ROUNDS_TRAP
    done AFTER_ROUNDS

/* Like EXIT, for a call, once it has borrowed rcx and pushed its return address. */
    public CALL_EXIT
    mark AT_CALLED, 0, SLOT_RCX
    mov dword ptr gs:[r11 + LOG_END], SOME
    hole CALL_EXIT_WORD
    mov dword ptr gs:[r11 + LOG_END + 4], SOME
    hole CALL_EXIT_DISPLACEMENT
    mov gs:[r11 + LOG_END + 8], esp
    log_commit NEAR_CALL_SIZE
    mark AT_ARRIVED, 0, SLOT_RCX
    if_log_full 1f
    mov rcx, gs:[SLOT_RCX]
    link CALL_EXIT_LINK
1:  trap_from_unit CALL_EXIT_TRAP
    done CALL_EXIT

/* Stands before the code that puts a branch's target in rax, and pushes a return address. */
    public FETCH
    mark AT_START, 0
    mov gs:[SLOT_RAX], rax
    mov gs:[SLOT_RCX], rcx
    mark AT_START, 0, SLOT_RAX, SLOT_RCX
    done FETCH

/* One of these follows for a branch to a stub, and stands before the code that reads its slot. */
    public JUMP_TO_STUB
    mark AT_READING, 0, SLOT_RAX, SLOT_RCX
    done JUMP_TO_STUB

    public CALL_OF_STUB
    mark AT_CALLED, 0, SLOT_RAX, SLOT_RCX
    done CALL_OF_STUB

/* An entry of 0 leads to the home's first routine. */
.macro look_up
    movsxd rcx, dword ptr [rax + 4 * rcx + HOME_TABLE]
    lea rax, [rax + rcx]
    jmp rax
.endm

/* Leaves a block for the address in rax, through the table. */
    public DISPATCH
    mark AT_JUMPED, 0, SLOT_RAX, SLOT_RCX
    mov gs:[SLOT_TARGET], rax
    mov dword ptr gs:[r11 + LOG_END], SOME
    hole DISPATCH_WORD
    mov gs:[r11 + LOG_END + 4], rax
    mov gs:[r11 + LOG_END + 12], esp
    log_commit LONG_SIZE
    mark AT_LANDING, 0, SLOT_RAX, SLOT_RCX
    if_log_full 1f
    movzx ecx, ax
    mov rax, [rip + SOME]
    hole DISPATCH_HOME
    look_up
1:  trap_from_unit DISPATCH_TRAP
    done DISPATCH

/* Where the table leads. The code before it has put the target in rcx, less this landing's own. */
    public LANDING
    mark AT_LANDING, 0, SLOT_RAX, SLOT_RCX
    jrcxz 1f
    jmp [rip + SOME]
    hole LANDING_HOME
1:  mov rax, gs:[SLOT_RAX]
    mov rcx, gs:[SLOT_RCX]
    link LANDING_LINK
    trap_from_unit LANDING_TRAP
    done LANDING

/* Goes to the routine that makes a system call, once rcx is borrowed and holds what follows. */
    public SYSTEM_CALL
    mark AT_START, 0, SLOT_RCX
    mov gs:[SLOT_TARGET], rcx
    mov dword ptr gs:[SLOT_WORD], SOME
    hole SYSTEM_CALL_WORD
    jmp [rip + SOME]
    hole SYSTEM_CALL_ROUTINE
    done SYSTEM_CALL

/* Starts each block of the private unit, whose code decoders may have known only for a moment. */
    public BORN
    mark AT_START, 0
    mov gs:[SLOT_RCX], rcx
    mark AT_START, 0, SLOT_RCX
    mov dword ptr gs:[r11 + LOG_END], LOG_BORN << 4
    mov dword ptr gs:[r11 + LOG_END + 4], SOME
    hole BORN_LOW
    mov dword ptr gs:[r11 + LOG_END + 8], SOME
    hole BORN_HIGH
    log_commit LONG_SIZE
    if_log_full 1f
    jmp 2f
1:  trap_from_unit BORN_TRAP
2:  mov rcx, gs:[SLOT_RCX]
    done BORN

/* Compares code that may have changed: CHECK, a load and a COMPARE for each 8 bytes, and CHECKED. */
    public CHECK
    mark AT_CHECK, 0
    mov gs:[SLOT_RAX], rax
    mov gs:[SLOT_RCX], rcx
    mark AT_CHECK, 0, SLOT_RAX, SLOT_RCX
    jmp 1f
    public CHECK_STALE
    mark AT_STALE, 0, SLOT_RAX, SLOT_RCX
    trap_from_unit CHECK_TRAP
1:  mark AT_CHECK, 0, SLOT_RAX, SLOT_RCX
    done CHECK

    public COMPARE
    movabs rcx, SOME
    hole COMPARE_NEGATED, 8
    lea rcx, [rcx + rax]
    jrcxz 1f
    .byte 0xe9 /* jmp */
    .long SOME
    hole COMPARE_STALE
1:  done COMPARE

    public CHECKED
    mov rax, gs:[SLOT_RAX]
    mov rcx, gs:[SLOT_RCX]
    done CHECKED

#include "routines.s"
#include "values.s"
#include "counting.s"

    .subsection 1
    public marks_end
