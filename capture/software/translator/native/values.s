/* The templates that log a function's arguments or result. Part of templates.S; see hooks.c. */

.macro by_return_address name
    mark AT_READING, 0, SLOT_RAX, SLOT_RCX
    movzx ecx, word ptr [rsp]
    mov rax, [rip + SOME]
    hole \name\()_HOME
    lea rax, [rax + rcx + SOME]
    hole \name\()_TABLE
.endm

/* Has returns to this call's caller log their result, from now on. */
    public AWAIT
    by_return_address AWAIT
    mov byte ptr [rax], 1
    done AWAIT

    public IF_AWAITED
    by_return_address IF_AWAITED
    movzx ecx, byte ptr [rax]
    jrcxz 1f
    jmp 2f
1:  .byte 0xe9 /* jmp */
    .long SOME
    hole IF_AWAITED_ELSE
2:  done IF_AWAITED

/* Makes sure of room for the whole entry. From here on, rcx is where its next part goes. */
    public OPEN_VALUES
    mark AT_READING, 0, SLOT_RAX, SLOT_RCX
    lea rcx, [r11 + LARGEST_VALUES]
    bswap rcx
    movzx ecx, cl
    jrcxz 1f
    jmp 2f
1:  trap_from_unit OPEN_VALUES_TRAP
2:  save_flags
    mark AT_READING, 0, SLOT_RAX, SLOT_RCX, SLOT_FLAGS
    mov gs:[r11 + LOG_END + 4], esp
    lea rcx, [r11 + VALUES_HEAD]
    done OPEN_VALUES

    public PUT_WORD
    mov gs:[rcx + LOG_END], rax
    add rcx, 8
    done PUT_WORD

/*
 * Copies the string at rax. A fault would reset the handler of a SIGSEGV that is blocked, so the
 * kernel is asked about each page first. Its answer is trusted until the thread's next system call.
 */
    public PUT_STRING
    mark AT_READING, 0, SLOT_RAX, SLOT_RCX, SLOT_FLAGS
    mov gs:[SLOT_RDX], rdx
    mov gs:[SLOT_RSI], rsi
    mov gs:[SLOT_RDI], rdi
    mov gs:[SLOT_R10], r10
    mark AT_READING, 0, SLOT_RAX, SLOT_RCX, SLOT_FLAGS, SLOT_RDX, SLOT_RSI, SLOT_RDI, SLOT_R10
    mov rsi, rax
    mov gs:[SLOT_STRING], rcx
    add rcx, 4
1:  mov rax, rsi /* at the start of the string, or of a further page */
    shr rax, 12
    jz 5f
    movzx edx, al
    add rax, gs:[SLOT_CALLED]
    cmp rax, gs:[8 * rdx + SLOT_READABLE]
    jne 4f
    mov rdi, gs:[SLOT_STRING]
    add rdi, 4 + LONGEST_STRING
    mov r10, 0x0101010101010101
    mov r11, 0x8080808080808080
7:  lea eax, [rsi + 8] /* a word at a time, short of the page's end and of the limit */
    test eax, 0xff8
    jz 2f
    lea rax, [rcx + 8]
    cmp rax, rdi
    jg 2f
    mov rdx, [rsi]
    mov gs:[rcx + LOG_END], rdx
    mov rax, rdx
    sub rax, r10
    not rdx
    and rax, rdx
    and rax, r11 /* the lowest bit left is in the first byte that is 0 */
    jnz 8f
    add rcx, 8
    add rsi, 8
    jmp 7b
8:  rep bsf rax, rax
    shr eax, 3
    add rcx, rax
    xor edx, edx /* STRING_WHOLE */
    jmp 6f
2:  movzx edx, byte ptr [rsi]
    test edx, edx
    jz 6f /* with STRING_WHOLE */
    cmp rcx, rdi
    je 3f
    mov gs:[rcx + LOG_END], dl
    inc rcx
    inc rsi
    test esi, 0xfff
    jnz 2b
    jmp 1b
3:  mov edx, STRING_LONGER
    jmp 6f
4:  mov gs:[SLOT_CURSOR], rcx
    mov gs:[SLOT_SOURCE], rsi
    and rsi, -4096
    mov eax, 14 /* rt_sigprocmask reads its set before it refuses this `how` */
    mov edi, -1
    xor edx, edx
    mov r10d, 8
    syscall
    mov rcx, gs:[SLOT_CURSOR]
    mov rsi, gs:[SLOT_SOURCE]
    cmp eax, -22 /* EINVAL */
    jne 5f
    mov rax, rsi
    shr rax, 12
    movzx edx, al
    add rax, gs:[SLOT_CALLED]
    mov gs:[8 * rdx + SLOT_READABLE], rax
    jmp 1b
5:  mov edx, STRING_UNREADABLE
6:  mov rdi, gs:[SLOT_STRING]
    lea eax, [rcx - 4]
    sub eax, edi
    shl edx, 16
    or eax, edx
    mov gs:[rdi + LOG_END], eax
    mov dword ptr gs:[rcx + LOG_END], 0
    add rcx, 3
    and rcx, -4
    mov rdx, gs:[SLOT_RDX]
    mov rsi, gs:[SLOT_RSI]
    mov rdi, gs:[SLOT_RDI]
    mov r10, gs:[SLOT_R10]
    mov r11, gs:[SLOT_INDEX]
    mark AT_READING, 0, SLOT_RAX, SLOT_RCX, SLOT_FLAGS
    done PUT_STRING

/* If the thread stops before its next instruction, the encoder drops the entry. */
    public CLOSE_VALUES
    mov dword ptr gs:[r11 + LOG_END], SOME
    hole CLOSE_VALUES_WORD
    sub rcx, r11
    mov gs:[r11 + LOG_END + 1], cx
    log_commit rcx
    restore_flags
    done CLOSE_VALUES

    public UNFETCH
    mark AT_START, 0, SLOT_RAX, SLOT_RCX
    mov rax, gs:[SLOT_RAX]
    mov rcx, gs:[SLOT_RCX]
    done UNFETCH
