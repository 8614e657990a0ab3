/*
 * The templates of counting.c. Part of templates.S.
 *
 * No mark says how to undo these. A signal's handler that interrupts one returns into it.
 */
#include "counting_layout.h"

    public COUNTING
    mark AT_ARRIVED, 0
    done COUNTING

    public SAVE_CX
    mov gs:[SLOT_RCX], rcx
    done SAVE_CX

    public RESTORE_CX
    mov rcx, gs:[SLOT_RCX]
    done RESTORE_CX

/* Adds 1 to a counter, unless it is 255. */
    public BUMP
    movzx ecx, byte ptr [rip + SOME]
    hole BUMP_LOAD
    lea ecx, [rcx - 255]
    jrcxz 1f
    mov [rip + SOME], cl
    hole BUMP_STORE
1:  done BUMP

/* The same where the flags do not matter. Borrowing rcx would cost three times as much. */
    public QUICK_BUMP
    cmp byte ptr [rip + SOME], 255
    hole QUICK_BUMP_LOAD, 5
    adc byte ptr [rip + SOME], 0
    hole QUICK_BUMP_STORE, 5
    done QUICK_BUMP

/* Where a branch leads until its target has been translated. */
    public STUB
    mov gs:[SLOT_RCX], rcx
    movabs rcx, SOME
    hole STUB_TARGET, 8
    jmp gs:[COUNTING_GO_TO]
    done STUB

/* Goes to the landings for the address in rax. rcx holds the source. */
    public FIND
    mov gs:[COUNTING_TARGET], rax
    mov gs:[COUNTING_SOURCE], rcx
    lea ecx, [4 * rax]
    movzx ecx, cx
    lea rax, [rip + SOME]
    hole FIND_CODE
    movsxd rcx, dword ptr [rax + rcx - 4 * LANDINGS]
    lea rax, [rax + rcx]
    jmp rax
    done FIND

/* Stands at COUNTING_CODE, and so ends each chain of landings. */
    public MISS
    jmp gs:[COUNTING_MISS]
    done MISS

/* A landing is this and a COMPARE, more of those if its code can change, perhaps ARRIVE, and CHECKED. */
    public LOAD_TARGET
    mov rax, gs:[COUNTING_TARGET]
    done LOAD_TARGET

/* Counts the edge to here, as edge_index() and edge_add() would. */
    public ARRIVE
    mov rcx, gs:[COUNTING_SOURCE]
    jrcxz 1f
    lahf
    seto al
    xor rcx, [rip + SOME]
    hole ARRIVE_PLACE
    imul rcx, gs:[COUNTING_MIXER]
    shr rcx, 48
    add rcx, gs:[COUNTING_COUNTERS]
    cmp byte ptr [rcx], 255
    adc byte ptr [rcx], 0
    add al, 0x7f
    sahf
1:  done ARRIVE

/* Stands before a system call, which would overwrite rcx anyway. */
    public GATE
    movzx ecx, al
    movzx ecx, byte ptr gs:[rcx + COUNTING_GATES]
    jrcxz 1f
    lea rcx, [rip + 1f]
    jmp gs:[COUNTING_GATE]
1:  done GATE
