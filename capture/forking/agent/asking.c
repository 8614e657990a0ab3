/* Questions for the supervisor. They need no descriptor, since the program may close any. */
#include "agent.h"

#include <linux/futex.h>

/* The first is the server's: a process that is killed keeps its mailbox until the run is over. */
static volatile struct mailbox *claim(enum question question)
{
    if (question == KILL || question == TIDY || question == MARK)
        return &control->mailboxes[0];
    control->is_untidy = true;
    for (;; SYS(sched_yield))
        for (int i = 1; i < MAILBOXES; i++)
            if (__sync_bool_compare_and_swap(&control->mailboxes[i].state, FREE, CLAIMED))
                return &control->mailboxes[i];
}

void ask(enum question question, uint64_t words[2])
{
    volatile struct mailbox *mailbox = claim(question);

    mailbox->question = question;
    mailbox->tid = SYS(gettid);
    mailbox->words[0] = words[0];
    mailbox->words[1] = words[1];
    mailbox->state = ASKED;
    control->states[mailbox - control->mailboxes] = true;
    __sync_fetch_and_add(&control->doorbell, 1);
    SYS(futex, &control->doorbell, FUTEX_WAKE, 1);
    while (mailbox->state == ASKED)
        SYS(futex, &mailbox->state, FUTEX_WAIT, ASKED);
    words[0] = mailbox->words[0];
    words[1] = mailbox->words[1];
    mailbox->state = FREE;
}

void await_release(void)
{
    while (!control->released)
        SYS(futex, &control->released, FUTEX_WAIT, 0);
    control->released = false;
}
