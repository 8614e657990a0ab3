/* Instructions and state that a translator is apt to get wrong. It exits 0 if all is well. */
#define EXPECT(condition) j##condition 9f; mov $__LINE__, %edi; jmp exit; 9:

	.globl _start
_start:
	/* Counted loops. */
	xor %eax, %eax
	mov $5, %ecx
1:	inc %eax
	loop 1b
	jrcxz 1f
	ud2
1:	cmp $5, %eax
	EXPECT(e)
	mov $3, %ecx
1:	cmp $2, %ecx
	loopne 1b
	cmp $1, %ecx
	EXPECT(e)

	/* Flags and the red zone survive every kind of branch. */
	movq $77, -128(%rsp)
	movq $78, -16(%rsp)
	stc
	jmp 1f
1:	lea 1f(%rip), %rax
	jmp *%rax
1:	call leaf
	EXPECT(c)
	cmpq $77, -128(%rsp)
	EXPECT(e)
	cmpq $78, -16(%rsp)
	EXPECT(e)

	/* A call pushes the true address, and a return may pop more, or go elsewhere. */
	call 1f
1:	pop %rax
	lea 1b(%rip), %rdx
	cmp %rax, %rdx
	EXPECT(e)
	mov %rsp, %rbx
	push %rax
	push %rax
	call pops_two
	cmp %rsp, %rbx
	EXPECT(e)
	call skips_two_bytes
	ud2

	/* Indirect operands of every form. */
	lea leaf(%rip), %r13
	push %r13
	call *(%rsp)
	pop %rax
	call *%rax
	notrack call *%r13
	bnd call *pointer(%rip)
	lea pointer(%rip), %r12
	xor %r9d, %r9d
	call *(%r12,%r9,8)
	addr32 call *(%r12d)

	/* Operands relative to rip, beside the registers that may stand in for it. */
	mov $1, %esi
	mov $2, %edi
	add value(%rip), %rsi
	xchg %rdi, value(%rip)
	cmp $41, %rsi
	EXPECT(e)
	cmp $40, %rdi
	EXPECT(e)
	imul $3, value(%rip), %esi
	cmp $6, %esi
	EXPECT(e)
	.byte 0x49, 0x8b, 0x05 /* mov value(%rip), %rax, with a needless REX.B */
	.long value - . - 4
	pushq value(%rip)
	popq copy(%rip)
	cmp copy(%rip), %rax
	EXPECT(e)
	mov value(%eip), %dh
	cmp $2, %dh
	EXPECT(e)

	/* No trap flag shows, and a system call leaves the true rip and flags in rcx and r11. */
	pushf
	testw $0x100, (%rsp)
	EXPECT(z)
	popf
	mov $39, %eax
	mov $5, %edx
	pushf
	syscall
1:	pop %rbx
	cmp %rbx, %r11
	EXPECT(e)
	lea 1b(%rip), %rbx
	cmp %rbx, %rcx
	EXPECT(e)
	cmp $5, %rdx
	EXPECT(e)

	/* Alignment checks apply to the program's accesses alone. */
	pushf
	orl $0x40000, (%rsp)
	popf
	call leaf
	pushf
	andl $~0x40000, (%rsp)
	popf

	/* A repeated instruction counts once. */
	lea copy(%rip), %rdi
	mov $8, %ecx
	xor %eax, %eax
	rep stosb
	cmpq $0, copy(%rip)
	EXPECT(e)

	/* A far return, more branches in a row than one path holds, and a straddled page. */
	pushq $0x33
	lea 1f(%rip), %rax
	push %rax
	lretq
1:	xor %eax, %eax
	.rept 40
	jnz exit
	.endr
	jmp 1f
	.balign 4096
	.skip 4090
1:	nop
	movabs $0x1122334455667788, %rax
	cmp $0x88, %al
	EXPECT(e)

	xor %edi, %edi
exit:	mov $231, %eax
	syscall

leaf:	ret
pops_two:
	ret $16
skips_two_bytes:
	addq $2, (%rsp)
	rep ret

	.data
pointer: .quad leaf
value:	.quad 40
copy:	.quad 0
	.section .note.GNU-stack, "", @progbits
