/*
 * What the C benchmarks share, whichever library they time: the work requests, the card's part
 * and the clock. Include it once, after defining _GNU_SOURCE.
 */
#include <endian.h>
#include <err.h>
#include <stdint.h>
#include <string.h>
#include <time.h>
#include <infiniband/verbs.h>

#define COUNT(a) (sizeof(a) / sizeof *(a))
#define CHECK(x) do { if (!(x)) errx(1, "%s:%d: failed: %s", __FILE__, __LINE__, #x); } while (0)
#define NOINLINE __attribute__((noinline))

enum { DEPTH = 256, OPS = 128, ROUNDS = 200, BATCH = 16, LEN = 32 };
enum { HW_WRITE = 0x08, HW_SEND = 0x0a };

enum op { SEND, INLINE, WRITE, UD, RECV, SRQ };
enum phase { POST, POLL, POLL_EMPTY };
struct bench { const char *name; enum op op; enum phase timed; int batch; };

/* ---- Work requests ---- */

static struct ibv_cq *cq;
static struct ibv_qp *qp;
static struct ibv_ah *ah;
static struct ibv_send_wr send_wr[BATCH];
static struct ibv_recv_wr recv_wr[BATCH];
/* Aligned, so that a poller on another core shares no cache line of it with the poster. */
static struct ibv_wc wc[OPS] __attribute__((aligned(128)));
static struct ibv_sge sge;

static void prepare_requests(const struct bench *b)
{
	static const char payload[LEN] __attribute__((aligned(64))) = "0123456789abcdefghijklmnopqrstuv";

	/* Only inline data is ever read, so other addresses can be fixed patterns. */
	sge = (struct ibv_sge){ b->op == INLINE ? (uintptr_t)payload : 0x1122334455667788, LEN, 0xa1a2a3a4 };
	for (int i = 0; i < b->batch; i++) {
		int more = i + 1 < b->batch;
		struct ibv_send_wr *s = &send_wr[i];
		recv_wr[i] = (struct ibv_recv_wr){ 0, more ? &recv_wr[i + 1] : NULL, &sge, 1 };
		*s = (struct ibv_send_wr){
			.next = more ? s + 1 : NULL, .sg_list = &sge, .num_sge = 1,
			.opcode = b->op == WRITE ? IBV_WR_RDMA_WRITE : IBV_WR_SEND,
			.send_flags = IBV_SEND_SIGNALED | (b->op == INLINE ? IBV_SEND_INLINE : 0),
			.wr.rdma = { 0x0102030405060708, 0xb1b2b3b4 } };
		if (b->op == UD)
			s->wr.ud = (typeof(s->wr.ud)){ ah, 0xc1c2c3, 0x51525354 };
	}
}

/* ---- The card's part ---- */

/* A queue as the card sees it. Only mem-free cards have a doorbell record. */
struct ring { uint8_t *buf, *record; unsigned offset, stride, slots, next; };
static struct { struct ring cq, sq, rq, srq; } card;

static struct ring *ring_of(enum op op)
{
	return op == SRQ ? &card.srq : op == RECV ? &card.rq : &card.sq;
}

static unsigned offset_in(const struct ring *r, unsigned i)
{
	return r->offset + i % r->slots * r->stride;
}

static uint8_t *slot(const struct ring *r, unsigned i)
{
	return r->buf + offset_in(r, i);
}

/* Completes the next n work requests, in order and successfully. */
static void card_complete(enum op op, int n)
{
	struct ring *wq = ring_of(op);

	while (n--) {
		uint8_t *cqe = slot(&card.cq, card.cq.next++);
		unsigned opcode = op >= RECV ? 4 /* SEND Only */ : op == WRITE ? HW_WRITE : HW_SEND;
		uint32_t words[8] = {
			[0] = htobe32(qp->qp_num), [5] = htobe32(LEN),
			[6] = htobe32(offset_in(wq, wq->next++)),
			[7] = htobe32(opcode << 24 | (op < RECV) << 23),	/* owner: software */
		};
		CHECK(cqe[31] & 0x80);	/* the provider handed this entry back */
		memcpy(cqe, words, sizeof words);
	}
}

/* ---- The clock ---- */

static int64_t now(void)
{
	struct timespec t;

	clock_gettime(CLOCK_MONOTONIC, &t);
	return t.tv_sec * 1000000000LL + t.tv_nsec;
}

#define TIME(round, stmt) do { int64_t t0 = now(); stmt; samples[round] = now() - t0; } while (0)

static int by_value(const void *a, const void *b)
{
	return (*(double *)a > *(double *)b) - (*(double *)a < *(double *)b);
}
