/*
 * The loops that libmthca is timed with, as a shared object for loops.rs to load. The header's
 * inline functions reach the library through `ibv_context.ops`, so this links with no libibverbs.
 */
#define _GNU_SOURCE
#include "../../benches/peer/harness.h"
#include "../../benches/peer/loops.h"

/* loops.rs declares the same two structures. */
struct description { const char *name; unsigned depth, inline_len, rounds, messages; };
struct queues {
	struct ibv_qp *qp;
	uint8_t *cqes;
	unsigned cq_slots, receive_stride, send_stride;
};

/* Describes loop number `index`. The name is null if there is no such loop. */
struct description describe_loop(unsigned index)
{
	if (index >= COUNT(warm_loops))
		return (struct description){ 0 };
	const struct bench *b = &warm_loops[index].shape;
	return (struct description){ b->name, DEPTH, b->op == INLINE ? LEN : 0, ROUNDS, OPS };
}

/* Runs one pass of a loop on fresh queues, and gives the nanoseconds of each round. */
void run_loop(unsigned index, const struct queues *q, double *samples)
{
	qp = q->qp;
	cq = qp->send_cq;
	card.cq = (struct ring){ .buf = q->cqes, .stride = 32, .slots = q->cq_slots };
	card.rq = (struct ring){ .stride = q->receive_stride, .slots = DEPTH };
	card.sq = (struct ring){ .offset = DEPTH * q->receive_stride, .stride = q->send_stride, .slots = DEPTH };
	prepare_requests(&warm_loops[index].shape);
	measure_loop(&warm_loops[index], samples);
	/* Using the sum keeps the reads of the buffers, which hold zeros. */
	CHECK(!sum);
}
