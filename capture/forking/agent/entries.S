/* The ways into the agent and out of it. They keep the program's flags, and use none of its stack. */
#include "layout.h"

#include <asm/unistd.h>

    .intel_syntax noprefix
    .section .note.GNU-stack, "", @progbits
    .text

#define SIG_SETMASK 2
#define ARCH_SET_GS 0x1001

.macro routine name
    .globl \name
    .hidden \name
\name:
.endm

/* `move` is given a register and its slot. These are the ones that setting the mask needs, */
.macro with_few move
    \move rdx, SLOT_RDX
    \move rsi, SLOT_RSI
    \move rdi, SLOT_RDI
    \move r10, SLOT_OTHERS+24
    \move r11, SLOT_R11
.endm

/* and these are the rest, but for rax and rcx. */
.macro with_rest move
    \move rsp, SLOT_RSP
    \move rbp, SLOT_RBP
    \move rbx, SLOT_OTHERS
    \move r8, SLOT_OTHERS+8
    \move r9, SLOT_OTHERS+16
    \move r12, SLOT_OTHERS+32
    \move r13, SLOT_OTHERS+40
    \move r14, SLOT_OTHERS+48
    \move r15, SLOT_OTHERS+56
.endm

.macro save register, slot
    mov gs:[\slot], \register
.endm

.macro restore register, slot
    mov \register, gs:[\slot]
.endm

/* The new mask is at rsi, and the old one goes to rdx. */
.macro set_mask
    mov eax, __NR_rt_sigprocmask
    mov edi, SIG_SETMASK
    mov r10d, 8
    syscall
.endm

/* The supervisor sends the held program here, with GS set. */
    routine start
    save rax, SLOT_RAX
    save rcx, SLOT_RCX
    movabs rax, PRIVATE + AREA_STACK
    save rax, SLOT_SELF
    mov ecx, REASON_START
    jmp .Lenter

    routine gate
    save rax, SLOT_RAX
    save rcx, COUNTING_TARGET
    mov ecx, REASON_GATE
    jmp .Lenter

/* A persistent function returns here. In translated code, that is a miss by itself. */
    routine returned
    lea rax, [rip + returned]
    save rax, COUNTING_TARGET

    routine miss
    mov ecx, REASON_MISS
.Lenter:
    save rcx, SLOT_RESUME
    with_few save
    lea rsi, [rip + .Leverything]
    restore rdx, SLOT_SELF
    lea rdx, [rdx + SLOT_MASK]
    set_mask
    with_rest save
    restore rsp, SLOT_SELF
    mov rdi, rsp
    pushfq
    pop qword ptr gs:[SLOT_EFLAGS]
    cld
    call entered
.Lleave:
    push qword ptr gs:[SLOT_EFLAGS]
    popfq
    with_rest restore
    restore rsi, SLOT_SELF
    lea rsi, [rsi + SLOT_MASK]
    mov edx, 0
    set_mask
    with_few restore
    jmp gs:[SLOT_RESUME]

/* Every handler, as the kernel sees it. It writes no slot, since they may be in use. */
    routine signalled
    mov r8, rdi
    push rax
    lea rsi, [rip + .Leverything]
    mov rdx, rsp
    set_mask
    pop rcx
    mov rdx, rsp
    mov rsi, r8
    restore rsp, SLOT_SELF
    mov rdi, rsp
    call start_handler
    jmp .Lleave

    routine go_to
    save rax, SLOT_RAX
    save rcx, COUNTING_TARGET
    mov qword ptr gs:[COUNTING_SOURCE], 0

    routine look_up
    restore rax, COUNTING_TARGET
    lea ecx, [4 * rax]
    movzx ecx, cx
    movabs rax, UNIT + COUNTING_CODE
    movsxd rcx, dword ptr [rax + rcx - 4 * LANDINGS]
    jrcxz 1f
    lea rax, [rax + rcx]
    jmp rax
1:  jmp miss

    routine jump
    restore rax, SLOT_RAX
    restore rcx, SLOT_RCX
    jmp gs:[COUNTING_TARGET]

/* Makes the call that the child's slots describe. The child leaves the agent, by its own area. */
    routine clone_into
    push rbx
    mov rbx, rdi
    mov rax, rsi
    mov r9, rsp
    mov rdi, [rbx + SLOT_RDI]
    mov rsi, [rbx + SLOT_RSI]
    mov rdx, [rbx + SLOT_RDX]
    mov r10, [rbx + SLOT_OTHERS + 24]
    mov r8, [rbx + SLOT_OTHERS + 8]
    syscall
    test rax, rax
    jz 1f
    pop rbx
    ret
1:  cmp rsp, r9
    je 2f
    mov [rbx + SLOT_RSP], rsp
2:  mov rsp, rbx
    mov eax, __NR_arch_prctl
    mov edi, ARCH_SET_GS
    mov rsi, rbx
    syscall
    jmp .Lleave

    routine return_from_signal
    mov rsp, rdi
    mov eax, __NR_rt_sigreturn
    syscall

    routine unmap_and_exit
    mov rdx, rsi
    mov esi, AREA_BYTES
    mov eax, __NR_munmap
    syscall
    mov rdi, rdx
    mov eax, __NR_exit
    syscall

    routine call_and_exit
    mov rsp, rcx
    call rdx
    xor edi, edi
    mov eax, __NR_exit_group
    syscall

/* A compiler may call these two, even in freestanding code. */
    routine memcpy
    mov rax, rdi
    mov rcx, rdx
    rep movsb
    ret

    routine memset
    mov r8, rdi
    mov eax, esi
    mov rcx, rdx
    rep stosb
    mov rax, r8
    ret

.Leverything:
    .quad -1
