/*
 * AFL's protocol: an order of 4 bytes asks for a run, and the reports are the child's pid, which
 * only AFL gets, and then its wait status.
 *
 * AFL times a run from its pid. So the pid waits until the run has ended or gone on for a moment,
 * and for as long as the child is having code translated.
 *
 * A persistent child takes orders and reports by itself, which spares two switches in each run.
 * It can be killed at any moment, so the kernel itself notes how far it has come: `read` puts the
 * order in the control page, and `sendfile` moves `reported_to` as it sends the status.
 */
#include "agent.h"

#include <sys/wait.h>
#include <time.h>

#define IN_FILE(field) (CONTROL - HOME + offsetof(struct control, field))
#define REPORTED (IN_FILE(zero) + 4)

#define MOMENT 5000000    /* nanoseconds */
#define MOST_MOMENTS 2000 /* of translating, in one run */

/* The low bits of `progress`. The others count the runs. */
enum phase { IDLE, RUNNING, ANNOUNCING, ANNOUNCED, PHASES };

static enum phase phase(void)
{
    return control->progress % PHASES;
}

/* The server and a persistent child may both try. */
static bool wins_announcement(uint64_t progress)
{
    return progress % PHASES == RUNNING &&
           __sync_bool_compare_and_swap(&control->progress, progress, progress + 1);
}

static void report(const int32_t *words, long count)
{
    if (SYS(write, process->setup.reports, words, 4 * count) != 4 * count)
        quit();
}

void take_order(void)
{
    if (control->order == NO_RUN && SYS(read, process->setup.orders, &control->order, 4) != 4)
        quit();
}

void start_run(void)
{
    control->progress += process->setup.is_for_afl ? RUNNING : ANNOUNCED;
}

void end_run(void)
{
    control->order = NO_RUN;
    control->reported_to = 0;
    control->progress = (control->progress / PHASES + 1) * PHASES;
}

/* The caller marks a run that lost edges, in a counter that no run has touched. */
static void note_touched(void)
{
    const uint64_t *counters = (const uint64_t *)HOME;
    uint64_t *touched = (uint64_t *)TOUCHED;

    if (!process->setup.asks_for_marks)
        return;
    for (size_t i = 0; i < BITMAP_SIZE / 8; i += 8) {
        const uint64_t *line = counters + i;

        if (line[0] | line[1] | line[2] | line[3] | line[4] | line[5] | line[6] | line[7])
            for (size_t j = i; j < i + 8; j++)
                touched[j] |= counters[j];
    }
}

static void mark_any_loss(int status)
{
    uint64_t words[2] = {status, 0};

    if (process->setup.asks_for_marks && control->is_lost) {
        control->is_lost = false;
        ask(MARK, words);
        await_release();
    }
}

bool report_return(void)
{
    note_touched();
    bool with_pid = wins_announcement(control->progress);

    while (!with_pid && phase() != ANNOUNCED)
        SYS(sched_yield);
    control->child = process->pid;
    control->reported_to = with_pid ? IN_FILE(child) : IN_FILE(zero);
    SYS(sendfile, process->setup.reports, process->setup.memory, &control->reported_to,
        REPORTED - control->reported_to);
    return control->reported_to == REPORTED;
}

int await_child(int32_t pid)
{
    const struct timespec moment = {0, MOMENT};
    const uint64_t child_signal = 1 << (SIGCHLD - 1);
    int status = 0, moments = 0;

    while (process->setup.is_for_afl && (process->setup.function || phase() == RUNNING)) {
        uint64_t progress = control->progress, helped = control->helped_ns;

        SYS(rt_sigtimedwait, &child_signal, NULL, &moment, 8);
        if (SYS(wait4, pid, &status, WNOHANG | __WALL))
            return status;
        moments = progress == control->progress ? moments + 1 : 0;
        if ((control->translating || helped != control->helped_ns) && moments < MOST_MOMENTS)
            continue;
        if (wins_announcement(progress)) {
            report(&pid, 1);
            control->progress++;
        }
    }
    SYS(wait4, pid, &status, __WALL);
    return status;
}

void report_end(int32_t pid, int status)
{
    const int32_t words[] = {pid, status};
    bool is_owed = control->order != NO_RUN && control->reported_to != REPORTED;
    bool is_announced = phase() == ANNOUNCED;

    if (is_owed && phase() == IDLE)
        return; /* the next child carries out the order */
    end_run();
    if (is_owed) {
        note_touched();
        mark_any_loss(status);
        report(words + is_announced, 2 - is_announced);
    }
}
