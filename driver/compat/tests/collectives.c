// Checks an all-to-all and an all-reduce among any number of MPI ranks, for the cases of `programs`.

#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>

static int rank, ranks;

// Each word differs with its sender, its receiver and its place, so a misplaced one is noticed.
static unsigned word(unsigned from, unsigned to, unsigned index) {
    return (index + 1) * 2654435761u + from * 1000003u + to * 10007u;
}

static void expect(const char *what, int index, unsigned found, unsigned expected) {
    if (found != expected) {
        printf("%s: word %d at rank %d is %#x, not %#x\n", what, index, rank, found, expected);
        MPI_Abort(MPI_COMM_WORLD, 1);
    }
}

static void check(int words) {
    unsigned *sent = calloc(ranks * words, sizeof *sent);
    unsigned *received = calloc(ranks * words, sizeof *received);
    for (int i = 0; i < ranks * words; i++)
        sent[i] = word(rank, i / words, i % words);

    MPI_Alltoall(sent, words, MPI_UNSIGNED, received, words, MPI_UNSIGNED, MPI_COMM_WORLD);
    for (int i = 0; i < ranks * words; i++)
        expect("all-to-all", i, received[i], word(i / words, rank, i % words));

    MPI_Allreduce(sent, received, words, MPI_UNSIGNED, MPI_SUM, MPI_COMM_WORLD);
    for (int i = 0; i < words; i++) {
        unsigned sum = 0;
        for (int from = 0; from < ranks; from++)
            sum += word(from, 0, i);
        expect("all-reduce", i, received[i], sum);
    }
    free(sent);
    free(received);
}

int main(int argc, char **argv) {
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &ranks);
    // MPI sends small messages at once, and moves large ones by RDMA after a handshake.
    for (int words = 1; words <= 1 << 18; words *= 8)
        check(words);
    printf("rank %d of %d is correct\n", rank, ranks);
    return MPI_Finalize();
}
