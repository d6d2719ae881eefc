// Collectives and one-sided puts, of sizes on both sides of the rendezvous threshold, with every word checked.
// Given a file's name, the ranks wait for that file before they end, so that their counters can be read.

#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

static int rank, ranks;

static unsigned word(int from, int to, int index) {
    return (from * 1009u + to + 1) * 2654435761u + index * 40503u;
}

static void check(const char *what, int index, unsigned found, unsigned wanted) {
    if (found == wanted) return;
    fprintf(stderr, "rank %d: word %d of %s is %#x, not %#x\n", rank, index, what, found, wanted);
    MPI_Abort(MPI_COMM_WORLD, 1);
}

static void exchange(int count) {
    unsigned *out = calloc(count * ranks, sizeof *out), *in = calloc(count * ranks, sizeof *in);
    for (int i = 0; i < count * ranks; i++) out[i] = word(rank, i / count, i % count);

    MPI_Alltoall(out, count, MPI_UNSIGNED, in, count, MPI_UNSIGNED, MPI_COMM_WORLD);
    for (int i = 0; i < count * ranks; i++) check("alltoall", i, in[i], word(i / count, rank, i % count));

    MPI_Allreduce(out, in, count, MPI_UNSIGNED, MPI_SUM, MPI_COMM_WORLD);
    for (int i = 0; i < count; i++) {
        unsigned sum = 0;
        for (int from = 0; from < ranks; from++) sum += word(from, 0, i);
        check("allreduce", i, in[i], sum);
    }

    MPI_Bcast(out, count, MPI_UNSIGNED, ranks - 1, MPI_COMM_WORLD);
    for (int i = 0; i < count; i++) check("bcast", i, out[i], word(ranks - 1, 0, i));
    free(out);
    free(in);
}

// To the rank that is halfway round, and so on the other host.
static void put(int count) {
    int to = (rank + ranks / 2) % ranks, from = (rank + ranks - ranks / 2) % ranks;
    unsigned *out = calloc(count, sizeof *out), *in;
    for (int i = 0; i < count; i++) out[i] = word(rank, to, i);
    MPI_Win window;
    MPI_Win_allocate(count * sizeof *in, sizeof *in, MPI_INFO_NULL, MPI_COMM_WORLD, &in, &window);
    MPI_Win_fence(0, window);
    MPI_Put(out, count, MPI_UNSIGNED, to, 0, count, MPI_UNSIGNED, window);
    MPI_Win_fence(0, window);
    for (int i = 0; i < count; i++) check("put", i, in[i], word(from, rank, i));
    MPI_Win_free(&window);
    free(out);
}

int main(int argc, char **argv) {
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &ranks);
    exchange(1);
    exchange(1000);
    exchange(1 << 16);
    put(1 << 16);
    MPI_Barrier(MPI_COMM_WORLD);
    if (rank == 0) printf("%d ranks are right\n", ranks);
    fflush(stdout);
    for (int tries = 0; argc > 1 && access(argv[1], F_OK) != 0 && tries < 2400; tries++) usleep(100000);
    return MPI_Finalize();
}
