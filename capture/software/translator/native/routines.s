/* The code at the start of each process's home, which all its units share. Part of templates.S. */

.macro save_flags
    lahf
    seto al
    mov gs:[SLOT_FLAGS], ax
.endm

.macro restore_flags
    mov ax, gs:[SLOT_FLAGS]
    add al, 0x7f
    sahf
.endm

.macro trap
    lea rcx, [rip]
    jmp .Ltrap
.endm

/* Writes an entry with the TSC. ecx holds its word. */
.macro log_time
    mov r11, gs:[SLOT_INDEX]
    mov gs:[r11 + LOG_END], ecx
    mov gs:[r11 + LOG_END + 4], eax
    mov gs:[r11 + LOG_END + 8], edx
    mov gs:[r11 + LOG_END + 12], esp
    log_commit LONG_SIZE
.endm

    public ROUTINES
.Lhome:

/* The table has no landing for the target. Finds one in the target's unit, and enters it there. */
    mark AT_LANDING, 0, SLOT_RAX, SLOT_RCX, SLOT_R11
    mov gs:[SLOT_RDX], rdx
    mov gs:[SLOT_RSI], rsi
    save_flags
    mark AT_LANDING, 0, SLOT_RAX, SLOT_RCX, SLOT_RDX, SLOT_RSI, SLOT_R11, SLOT_FLAGS
    mov rsi, gs:[SLOT_TARGET]
    lea rcx, [rip + .Lhome + HOME_DIRECTORY - BINDING_SIZE]
1:  add rcx, BINDING_SIZE
    mov rdx, [rcx + 16]
    test rdx, rdx
    jz 2f
    mov rax, rsi
    sub rax, [rcx]
    cmp rax, [rcx + 8]
    jae 1b
    jmp 3f
2:  mov rdx, [rip + .Lhome + HOME_PRIVATE]
3:  sub rsi, [rdx + UNIT_BASE]
    mov eax, esi
    shr eax, 4
    and eax, [rdx + UNIT_MASK]
    mov eax, [rdx + 4 * rax + UNIT_BUCKETS]
4:  test eax, eax
    jz 6f
    cmp rsi, [rdx + rax + LANDING_KEY]
    je 5f
    mov eax, [rdx + rax + LANDING_NEXT]
    jmp 4b
5:  lea rcx, [rdx + rax]
    lea rdx, [rip + .Lhome]
    mov rax, rcx
    sub rax, rdx
    movzx esi, word ptr gs:[SLOT_TARGET]
    mov [rdx + 4 * rsi + HOME_TABLE], eax
    restore_flags
    mov rdx, gs:[SLOT_RDX]
    mov rsi, gs:[SLOT_RSI]
    jmp rcx
6:  trap

/* Makes a system call, unless the tracer wants to see it. */
    public ROUTINES_SYSTEM_CALL
    mark AT_CALLING, 0, SLOT_RCX, SLOT_R11
    mov gs:[SLOT_RAX], rax
    mov gs:[SLOT_RDX], rdx
    mark AT_CALLING, 0, SLOT_RAX, SLOT_RCX, SLOT_RDX, SLOT_R11
    mov ecx, eax
    mov gs:[SLOT_NUMBER], rcx
    save_flags
    mark AT_CALLING, 0, SLOT_RAX, SLOT_RCX, SLOT_RDX, SLOT_R11, SLOT_FLAGS
    cmp byte ptr gs:[SLOT_CLOSED], 0
    jne .Lgated
    cmp ecx, KNOWN_CALLS
    jae .Lgated
    lea rax, [rip + .Lhome + HOME_GATES]
    mov al, [rax + rcx]
    cmp al, GATE_ALWAYS
    jb .Lcall
    je .Lgated
    cmp al, GATE_WRITE
    jae .Lcall
    cmp al, GATE_OPENAT
    ja 1f
    je 8f
    cmp edi, 0x1002 /* ARCH_SET_FS */
    je .Lcall
    jmp .Lgated
8:  test dl, 3 /* O_ACCMODE */
    jz .Lcall
    jmp .Lgated
1:  cmp al, GATE_MREMAP
    ja .Lrange
    jb 2f
    test r10b, 2 /* MREMAP_FIXED */
    jz .Lrange
    jmp .Lgated
2:  test dl, 4 /* PROT_EXEC */
    jnz .Lgated
    cmp al, GATE_MMAP
    jne .Lrange
    mov eax, r10d
    and eax, 0x21 /* MAP_ANONYMOUS, MAP_SHARED */
    cmp eax, 1
    je .Lgated
    test r10b, 0x10 /* MAP_FIXED */
    jz .Lcall
.Lrange:
    lea rdx, [rdi + rsi]
    lea r11, [rip + .Lhome + HOME_GUARDS - 16]
    mov ecx, [rip + .Lhome + HOME_GUARD_COUNT]
3:  add r11, 16
    sub ecx, 1
    jb .Lcall
    cmp rdi, [r11 + 8]
    jae 3b
    cmp rdx, [r11]
    jbe 3b
.Lgated:
    mark AT_GATED, 0, SLOT_RAX, SLOT_RCX, SLOT_RDX, SLOT_R11, SLOT_FLAGS
    trap
.Lcall:
    mark AT_CALLING, 0, SLOT_RAX, SLOT_RCX, SLOT_RDX, SLOT_R11, SLOT_FLAGS
    restore_flags
    rdtsc
    mov gs:[SLOT_CALLED], eax
    mov gs:[SLOT_CALLED + 4], edx
    mov ecx, gs:[SLOT_WORD]
    log_time
    mark AT_CALLING, LONG_SIZE, SLOT_RAX, SLOT_RCX, SLOT_RDX, SLOT_R11
    mov byte ptr gs:[SLOT_IN_KERNEL], 1
    mov rax, gs:[SLOT_RAX]
    mov rdx, gs:[SLOT_RDX]
    mark AT_CALLING, LONG_SIZE, SLOT_RCX, SLOT_R11 /* a restart may have changed rax */
    syscall
    mark AT_RETURNED, 0
    mov byte ptr gs:[SLOT_IN_KERNEL], 0
    mov gs:[SLOT_RAX], rax
    mov gs:[SLOT_R11], r11
    mov rcx, gs:[SLOT_TARGET]
    mov gs:[SLOT_RCX], rcx
    mark AT_RETURNED, 0, SLOT_RAX, SLOT_RDX, SLOT_R11, SLOT_FLAGS
    cmp rax, -4 /* EINTR */
    je 4f
    test rax, rax
    jle 5f
    lea rcx, [rip + .Lhome + HOME_GATES]
    add rcx, gs:[SLOT_NUMBER]
    cmp byte ptr [rcx], GATE_WRITE
    jb 5f
    ja 7f
    cmp rax, rdx
    jae 5f
7:  rdtsc
    shl rdx, 32
    or rax, rdx
    sub rax, gs:[SLOT_CALLED]
    cmp rax, SLOW_CALL
    jb 5f
4:  mark AT_WOKEN, 0, SLOT_RAX, SLOT_RDX, SLOT_R11, SLOT_FLAGS
    trap
5:  mark AT_RETURNED, 0, SLOT_RAX, SLOT_RDX, SLOT_R11, SLOT_FLAGS
    restore_flags
    rdtsc
    mov ecx, LOG_RESUME << 4
    log_time
    mark AT_LANDING, 0, SLOT_RAX, SLOT_RCX, SLOT_RDX, SLOT_R11
    mov rdx, gs:[SLOT_RDX]
    if_log_full 6f
    movzx ecx, word ptr gs:[SLOT_TARGET]
    lea rax, [rip + .Lhome]
    look_up
6:  trap

/*
 * The tracer's way to map a file for one stop. The registers hold the call that opens it, and
 * mmap's flags and offset; its first three arguments are in r12 to r14. If the file lands there,
 * it gets any advice in r15. The three results are left in r8, rbp and r15.
 */
    public ROUTINES_MAP
    syscall
    mov r8, rax
    test rax, rax
    js 2f
    mov eax, 9 /* mmap */
    mov rdi, r12
    mov rsi, r13
    mov rdx, r14
    syscall
    mov rbp, rax
    cmp rax, r12
    jne 1f
    mov edx, r15d
    test edx, edx
    jz 1f
    mov eax, 28 /* madvise */
    syscall
    mov r15, rax
1:  mov eax, 3 /* close */
    mov edi, r8d
    syscall
2:  xor edx, edx
    jmp .Lblock_signals

/* Stops the thread for the tracer, with every other signal held off. rcx holds the origin. */
    public ROUTINES_TRAP
.Ltrap:
    mov gs:[SLOT_TRAP], rax
    mov gs:[SLOT_TRAP + 8], rdx
    mov gs:[SLOT_TRAP + 16], rsi
    mov gs:[SLOT_TRAP + 24], rdi
    mov gs:[SLOT_TRAP + 32], r10
    mov gs:[SLOT_TRAP + 40], r11
    mov gs:[SLOT_ORIGIN], rcx
    public ROUTINES_SAVED
    mov rdx, gs:[SLOT_MASK_AT]
.Lblock_signals:
    mov eax, 14 /* rt_sigprocmask */
    mov edi, 2  /* SIG_SETMASK */
    lea rsi, [rip + 2f]
    mov r10d, 8
    syscall
    public ROUTINES_BLOCKED
1:  mov eax, 186 /* gettid */
    syscall
    mov edi, eax
    mov esi, TRAP_SIGNAL
    mov eax, 200 /* tkill */
    syscall
    public ROUTINES_SENT
    jmp 1b /* again, if a change of the signal's disposition has discarded it */
2:  .quad ~(1 << (TRAP_SIGNAL - 1))
    done ROUTINES
