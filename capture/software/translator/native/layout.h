/*
 * Where things are in the memory that the translator adds to a process:
 *
 *     | shared units ... | private unit | routines | directory, guards, table | areas ...
 *                                       ^ home
 *
 * The units lie within 2 GiB below the home. Python reads these numbers from _native.
 */
#pragma once

/* A thread's area: its log, of any size, and then these slots, which GS points at. */
#define SLOT_RAX 0
#define SLOT_RCX 8
#define SLOT_RDX 16
#define SLOT_RBP 24
#define SLOT_RSI 32
#define SLOT_RDI 40
#define SLOT_R11 48        /* the program's, while the register holds a copy of SLOT_INDEX */
#define SLOT_FLAGS 56      /* lahf's in the high byte, and seto's in the low */
#define SLOT_TRAP 64       /* rax, rdx, rsi, rdi, r10 and r11, in the trap routine */
#define SLOT_ORIGIN 112    /* the address of the code that went to the trap routine */
#define SLOT_OLD_MASK 120  /* the signal mask, while the trap routine blocks everything */
#define SLOT_INDEX 128     /* where the next log entry goes, counting up to 0 at LOG_END */
#define SLOT_TARGET 136    /* of the branch being looked up, or where a system call returns to */
#define SLOT_MASK_AT 144   /* the address of SLOT_OLD_MASK */
#define SLOT_CLOSED 152    /* if not 0, every system call traps */
#define SLOT_WORD 160      /* the log's word for the system call being made */
#define SLOT_NUMBER 168    /* that call's number */
#define SLOT_CALLED 176    /* the TSC when it was made */
#define SLOT_IN_KERNEL 184 /* if not 0, the thread is in no unit until its next look-up */
#define SLOT_R10 192
#define SLOT_STRING 200 /* where the string that is being logged starts in the log */
#define SLOT_CURSOR 208 /* where its next byte goes, and comes from, during a system call */
#define SLOT_SOURCE 216
#define SLOT_READABLE 256 /* by its low byte, the number of a readable page plus SLOT_CALLED */
#define SLOTS_SIZE 2304
#define RCX_IN_R11 248 /* no slot: in a mark, it says where the program's rcx is */
#define LOG_END (-64)  /* an entry or two may run past it */

/* The home. Only the routines are executable, and they come first. */
#define HOME_GATES 0x800 /* for each system call, one of the GATE_ values */
#define HOME_DATA 0x1000
#define HOME_PRIVATE 0x1000     /* the address of the private unit */
#define HOME_GUARD_COUNT 0x1008 /* how many guards there are */
#define HOME_SCRATCH 0x1040     /* a path, for a call that the tracer injects */
#define HOME_GUARDS 0x1100      /* start and end of each range that has held code */
#define HOME_DIRECTORY 0x2000   /* start, size and unit of each bound file, up to a unit of 0 */
#define HOME_AWAITED \
    0x8000 /* two tables, by a return address's low 16 bits: whether to log results */
#define AWAITED_SIZE 0x10000
#define HOME_TABLE 0x28000 /* by an address's low 16 bits, a landing less the home */
#define HOME_SIZE 0x68000
#define MOST_GUARDS 128
#define MOST_BINDINGS 1000
#define BINDING_SIZE 24

/* When a system call traps. */
#define GATE_NEVER 0
#define GATE_ALWAYS 1
#define GATE_ARCH_PRCTL 2 /* unless it sets FS */
#define GATE_OPENAT 3     /* if it opens for writing */
#define GATE_MMAP 4       /* if it maps code, shares a file, or replaces guarded memory */
#define GATE_MPROTECT 5   /* if it makes code, or changes guarded memory */
#define GATE_MREMAP 6     /* if it moves guarded memory, or chooses where to */
#define GATE_RANGE 7      /* if its first two arguments cover guarded memory */
#define GATE_WRITE 8      /* afterwards, if it was slow and did less than its third argument */
#define GATE_VECTOR 9     /* afterwards, if it was slow and did anything */
#define KNOWN_CALLS 470   /* newer ones always trap */

#define SLOW_CALL 200000 /* TSC ticks */

/* A unit. Each process has its own copy of the first page, and so its own values for these. */
#define UNIT_BASE 0    /* what the unit's addresses count from */
#define UNIT_NEGATED 8 /* minus that. Any other value keeps threads from landing in the unit. */
#define UNIT_HOME 16
#define UNIT_TRAP 24 /* the addresses of two routines */
#define UNIT_SYSTEM_CALL 32
#define UNIT_MASK 40        /* one less than the number of buckets */
#define UNIT_BUCKETS 0x1000 /* by an address's bits, the offset of a landing */

/* Before each landing stand its address in the unit's terms, and the next of its bucket. */
#define LANDING_KEY (-12)
#define LANDING_NEXT (-4)

/* Nobody uses SIGSTKFLT, and unlike the signal of an int3 it resets no handler or mask. */
#define TRAP_SIGNAL 16

/* Where the program is, at a point of a template. recovery.py's `At` describes them. */
#define AT_START 0
#define AT_COPY 1
#define AT_CHECK 2
#define AT_STALE 3
#define AT_CALLED 4
#define AT_ARRIVED 5
#define AT_JUMPED 6
#define AT_LANDING 7
#define AT_CALLING 8
#define AT_GATED 9
#define AT_RETURNED 10
#define AT_WOKEN 11
#define AT_READING 12
