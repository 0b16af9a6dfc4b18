/*
 * Moves data between two cards with Linux's verbs, and checks every byte of both buffers.
 * Usage: check-bytes REQUESTER_DEVICE RESPONDER_DEVICE CASE, or check-bytes --list
 */
#include <arpa/inet.h>
#include <errno.h>
#include <infiniband/verbs.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#define COUNT(array) (sizeof(array) / sizeof(*(array)))
#define REQUIRE(condition) \
	do { \
		if (!(condition)) { \
			fprintf(stderr, "line %d: not %s (errno %d)\n", __LINE__, #condition, errno); \
			exit(1); \
		} \
	} while (0)

enum { BUFFER = 1100 * 1024, DEPTH = 512, SEGMENTS = 3, GAP = 5, INLINE = 200, IMMEDIATE = 0x01020304 };
/* Close to the end of the 24 bits, so that sequence numbers wrap. */
enum { FIRST_PSN = 0xfffff0 };

struct end {
	struct ibv_context *context;
	struct ibv_pd *pd;
	struct ibv_cq *cq;
	struct ibv_qp *qp;
	struct ibv_mr *mr;
	uint8_t *memory;
	/* What `memory` must hold. */
	uint8_t *expected;
};

static struct end requester, responder;
static const uint32_t sizes[] = { 0, 1, 3, 255, 1023, 1024, 1025, 4096, 65537, 1024 * 1024 };

static void open_end(struct end *end, const char *name)
{
	struct ibv_device **device = ibv_get_device_list(NULL);
	REQUIRE(device);
	while (*device && strcmp(ibv_get_device_name(*device), name))
		device++;
	REQUIRE(*device);
	REQUIRE(end->context = ibv_open_device(*device));
	REQUIRE(end->pd = ibv_alloc_pd(end->context));
	REQUIRE(end->cq = ibv_create_cq(end->context, 2 * DEPTH, NULL, NULL, 0));
	REQUIRE(end->memory = malloc(BUFFER));
	REQUIRE(end->expected = malloc(BUFFER));
	for (size_t i = 0; i < BUFFER; i++)
		end->memory[i] = end->expected[i] = random();
	int access = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ;
	REQUIRE(end->mr = ibv_reg_mr(end->pd, end->memory, BUFFER, access));
	struct ibv_qp_init_attr init = {
		.send_cq = end->cq,
		.recv_cq = end->cq,
		.cap = { DEPTH, DEPTH, SEGMENTS, SEGMENTS, INLINE },
		.qp_type = IBV_QPT_RC,
	};
	REQUIRE(end->qp = ibv_create_qp(end->pd, &init));
}

static void connect_end(struct end *end, const struct end *peer, bool global)
{
	struct ibv_qp_attr attr = { .qp_state = IBV_QPS_RESET };
	REQUIRE(!ibv_modify_qp(end->qp, &attr, IBV_QP_STATE));

	struct ibv_port_attr port;
	REQUIRE(!ibv_query_port(peer->context, 1, &port));
	attr = (struct ibv_qp_attr){
		.qp_state = IBV_QPS_INIT,
		.port_num = 1,
		.qp_access_flags = IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ,
		.path_mtu = IBV_MTU_1024,
		.dest_qp_num = peer->qp->qp_num,
		.rq_psn = FIRST_PSN,
		.sq_psn = FIRST_PSN,
		.max_dest_rd_atomic = 4,
		.max_rd_atomic = 4,
		.min_rnr_timer = 16,
		.timeout = 14,
		.retry_cnt = 3,
		.rnr_retry = 7,
		.ah_attr = { .dlid = port.lid, .port_num = 1, .is_global = global, .grh.hop_limit = 1 },
	};
	REQUIRE(!ibv_query_gid(peer->context, 1, 0, &attr.ah_attr.grh.dgid));
	REQUIRE(!ibv_modify_qp(end->qp, &attr,
			       IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS));
	attr.qp_state = IBV_QPS_RTR;
	REQUIRE(!ibv_modify_qp(end->qp, &attr,
			       IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN |
			       IBV_QP_RQ_PSN | IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER));
	attr.qp_state = IBV_QPS_RTS;
	REQUIRE(!ibv_modify_qp(end->qp, &attr,
			       IBV_QP_STATE | IBV_QP_SQ_PSN | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT |
			       IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC));
}

static void connect_both(bool global)
{
	connect_end(&requester, &responder, global);
	connect_end(&responder, &requester, global);
}

static struct ibv_wc await(struct end *end, uint64_t id, enum ibv_wc_status status)
{
	struct ibv_wc wc;
	time_t deadline = time(NULL) + 30;
	int found;
	while (!(found = ibv_poll_cq(end->cq, 1, &wc)))
		REQUIRE(time(NULL) < deadline);
	REQUIRE(found == 1);
	if (wc.status != status)
		fprintf(stderr, "request %lu: %s\n", wc.wr_id, ibv_wc_status_str(wc.status));
	REQUIRE(wc.status == status && wc.wr_id == id && wc.qp_num == end->qp->qp_num);
	return wc;
}

static void compare(void)
{
	REQUIRE(!memcmp(requester.memory, requester.expected, BUFFER));
	REQUIRE(!memcmp(responder.memory, responder.expected, BUFFER));
}

/* Up to SEGMENTS pieces of a buffer, with gaps between them. */
struct list {
	struct end *end;
	struct ibv_sge sge[SEGMENTS];
	int count;
};

static struct list list_of(struct end *end, size_t offset, uint32_t size, int pieces)
{
	struct list list = { .end = end };
	for (; pieces; pieces--) {
		uint32_t length = size / pieces;
		if (length)
			list.sge[list.count++] =
				(struct ibv_sge){ (uintptr_t)end->memory + offset, length, end->mr->lkey };
		offset += length + GAP;
		size -= length;
	}
	return list;
}

static uint8_t *expected_at(const struct list *list, int piece)
{
	return list->end->expected + (list->sge[piece].addr - (uintptr_t)list->end->memory);
}

/* Does to the expected contents what the cards are to do to the real ones. */
static void expect_copy(const struct list *to, const struct list *from)
{
	static uint8_t message[BUFFER];
	size_t size = 0, done = 0;
	for (int i = 0; i < from->count; size += from->sge[i++].length)
		memcpy(message + size, expected_at(from, i), from->sge[i].length);
	for (int i = 0; i < to->count && done < size; done += to->sge[i++].length)
		memcpy(expected_at(to, i), message + done,
		       size - done < to->sge[i].length ? size - done : to->sge[i].length);
}

static void post_receive(uint64_t id, struct list *list)
{
	struct ibv_recv_wr wr = { .wr_id = id, .sg_list = list->sge, .num_sge = list->count }, *bad;
	REQUIRE(!ibv_post_recv(responder.qp, &wr, &bad));
}

static struct ibv_send_wr request(uint64_t id, enum ibv_wr_opcode opcode, struct list *local,
				  size_t remote_offset)
{
	return (struct ibv_send_wr){
		.wr_id = id,
		.sg_list = local->sge,
		.num_sge = local->count,
		.opcode = opcode,
		.send_flags = IBV_SEND_SIGNALED,
		.imm_data = htonl(IMMEDIATE),
		.wr.rdma = { (uintptr_t)responder.memory + remote_offset, responder.mr->rkey },
	};
}

static void post(struct ibv_send_wr wr)
{
	struct ibv_send_wr *bad;
	REQUIRE(!ibv_post_send(requester.qp, &wr, &bad));
}

static void transfer(enum ibv_wr_opcode opcode, uint32_t size, int pieces, int flags)
{
	bool is_send = opcode == IBV_WR_SEND || opcode == IBV_WR_SEND_WITH_IMM;
	bool immediate = opcode == IBV_WR_SEND_WITH_IMM || opcode == IBV_WR_RDMA_WRITE_WITH_IMM;
	size_t offset = random() % 8192;
	struct list local = list_of(&requester, random() % 8192, size, pieces), none = { 0 };
	struct list remote = is_send ? list_of(&responder, offset, size + 9, SEGMENTS + 1 - pieces) :
				       list_of(&responder, offset, size, 1);
	if (is_send || immediate)
		post_receive(1, is_send ? &remote : &none);

	struct ibv_send_wr wr = request(2, opcode, &local, offset);
	wr.send_flags |= flags;
	post(wr);
	struct ibv_wc wc = await(&requester, 2, IBV_WC_SUCCESS);
	if (opcode == IBV_WR_RDMA_READ) {
		REQUIRE(wc.opcode == IBV_WC_RDMA_READ && wc.byte_len == size);
		expect_copy(&local, &remote);
	} else {
		REQUIRE(wc.opcode == (is_send ? IBV_WC_SEND : IBV_WC_RDMA_WRITE));
		expect_copy(&remote, &local);
	}
	if (is_send || immediate) {
		wc = await(&responder, 1, IBV_WC_SUCCESS);
		REQUIRE(wc.opcode == (is_send ? IBV_WC_RECV : IBV_WC_RECV_RDMA_WITH_IMM));
		REQUIRE(wc.byte_len == size && !!(wc.wc_flags & IBV_WC_WITH_IMM) == immediate);
		REQUIRE(!immediate || ntohl(wc.imm_data) == IMMEDIATE);
	}
	compare();
}

static void sweep(enum ibv_wr_opcode opcode)
{
	for (size_t i = 0; i < COUNT(sizes); i++) {
		transfer(opcode, sizes[i], 1, 0);
		transfer(opcode, sizes[i], SEGMENTS, 0);
	}
}

static void sends(void)
{
	sweep(IBV_WR_SEND);
	sweep(IBV_WR_SEND_WITH_IMM);
}

static void writes(void)
{
	sweep(IBV_WR_RDMA_WRITE);
	sweep(IBV_WR_RDMA_WRITE_WITH_IMM);
}

static void reads(void)
{
	sweep(IBV_WR_RDMA_READ);
}

static void inline_data(void)
{
	for (uint32_t size = 0; size <= INLINE; size += size < 30 ? 1 : 34) {
		transfer(IBV_WR_SEND, size, 2, IBV_SEND_INLINE);
		transfer(IBV_WR_RDMA_WRITE, size, 1, IBV_SEND_INLINE);
	}
}

static void global_route(void)
{
	connect_both(true);
	transfer(IBV_WR_SEND, 5000, 2, 0);
	transfer(IBV_WR_RDMA_READ, 5000, 2, 0);
}

/* More reads than may be under way at once, then a fenced write of what they fetched. */
static void fence(void)
{
	enum { READS = 12, SIZE = 3000, TARGET = 100000 };
	struct ibv_send_wr wrs[READS + 1];
	struct list lists[READS + 1];
	for (int i = 0; i < READS; i++) {
		lists[i] = list_of(&requester, i * SIZE, SIZE, 1);
		wrs[i] = request(i, IBV_WR_RDMA_READ, &lists[i], i * SIZE);
		wrs[i].next = &wrs[i + 1];
	}
	lists[READS] = list_of(&requester, (READS - 1) * SIZE, SIZE, 1);
	wrs[READS] = request(READS, IBV_WR_RDMA_WRITE, &lists[READS], TARGET);
	wrs[READS].send_flags |= IBV_SEND_FENCE;
	post(wrs[0]);
	for (int i = 0; i <= READS; i++)
		await(&requester, i, IBV_WC_SUCCESS);
	memcpy(requester.expected, responder.expected, READS * SIZE);
	memcpy(responder.expected + TARGET, responder.expected + (READS - 1) * SIZE, SIZE);
	compare();
}

/* Batches that need two doorbells each, until the 16-bit counters of both queues have wrapped. */
static void long_batches(void)
{
	enum { BATCH = 300, SIZE = 8 };
	static struct ibv_send_wr wrs[BATCH];
	static struct list lists[BATCH];
	for (int sent = 0; sent < 66000; sent += BATCH) {
		for (int i = 0; i < BATCH; i++) {
			struct list target = list_of(&responder, (sent + i) * SIZE, SIZE, 1);
			post_receive(i, &target);
			lists[i] = list_of(&requester, (sent + i) * SIZE, SIZE, 1);
			expect_copy(&target, &lists[i]);
			wrs[i] = request(i, IBV_WR_SEND, &lists[i], 0);
			if (i < BATCH - 1) {
				wrs[i].next = &wrs[i + 1];
				wrs[i].send_flags = 0;
			}
		}
		post(wrs[0]);
		await(&requester, BATCH - 1, IBV_WC_SUCCESS);
		for (int i = 0; i < BATCH; i++)
			await(&responder, i, IBV_WC_SUCCESS);
	}
	compare();
}

static void late_receive(void)
{
	struct list from = list_of(&requester, 0, 5000, 1), to = list_of(&responder, 7, 5000, 2);
	struct ibv_wc wc;
	post(request(1, IBV_WR_SEND, &from, 0));
	usleep(200 * 1000);
	REQUIRE(!ibv_poll_cq(requester.cq, 1, &wc));
	post_receive(2, &to);
	await(&requester, 1, IBV_WC_SUCCESS);
	await(&responder, 2, IBV_WC_SUCCESS);
	expect_copy(&to, &from);
	compare();
}

/* The request fails with no byte changed, what follows it is flushed, and a reset mends the QPs. */
static void refused(struct ibv_send_wr wr, enum ibv_wc_status status)
{
	struct list none = { 0 };
	struct ibv_send_wr follower = request(9, IBV_WR_RDMA_WRITE, &none, 0);
	wr.next = &follower;
	post(wr);
	await(&requester, wr.wr_id, status);
	await(&requester, 9, IBV_WC_WR_FLUSH_ERR);
	compare();
	connect_both(false);
	transfer(IBV_WR_SEND, 100, 1, 0);
}

static void errors(void)
{
	struct list local = list_of(&requester, 0, 5000, 1);
	struct ibv_send_wr wr = request(1, IBV_WR_RDMA_WRITE, &local, 0);
	wr.wr.rdma.rkey ^= 1;
	refused(wr, IBV_WC_REM_ACCESS_ERR);
	refused(request(2, IBV_WR_RDMA_WRITE, &local, BUFFER - 4999), IBV_WC_REM_ACCESS_ERR);
	refused(request(3, IBV_WR_RDMA_READ, &local, BUFFER - 4999), IBV_WC_REM_ACCESS_ERR);

	struct list outside = list_of(&requester, BUFFER - 4999, 5000, 1);
	refused(request(4, IBV_WR_RDMA_WRITE, &outside, 0), IBV_WC_LOC_PROT_ERR);

	struct ibv_qp_attr attr = { .qp_state = IBV_QPS_ERR };
	struct list small = list_of(&responder, 0, 10, 1);
	post_receive(5, &small);
	REQUIRE(!ibv_modify_qp(responder.qp, &attr, IBV_QP_STATE));
	await(&responder, 5, IBV_WC_WR_FLUSH_ERR);
	refused(request(6, IBV_WR_SEND, &local, 0), IBV_WC_RETRY_EXC_ERR);

	post_receive(7, &small);
	post(request(8, IBV_WR_SEND, &local, 0));
	await(&requester, 8, IBV_WC_REM_INV_REQ_ERR);
	await(&responder, 7, IBV_WC_LOC_LEN_ERR);
	compare();
}

static const struct {
	const char *name;
	void (*run)(void);
} cases[] = {
	{ "sends", sends },
	{ "writes", writes },
	{ "reads", reads },
	{ "inline", inline_data },
	{ "global-route", global_route },
	{ "fence", fence },
	{ "long-batches", long_batches },
	{ "late-receive", late_receive },
	{ "errors", errors },
};

int main(int argc, char **argv)
{
	bool list = argc == 2 && !strcmp(argv[1], "--list");
	for (size_t i = 0; i < COUNT(cases); i++) {
		if (list) {
			puts(cases[i].name);
		} else if (argc == 4 && !strcmp(argv[3], cases[i].name)) {
			open_end(&requester, argv[1]);
			open_end(&responder, argv[2]);
			connect_both(false);
			cases[i].run();
			/* The kernel frees everything, which tests that path too. */
			return 0;
		}
	}
	if (!list)
		fputs("usage: check-bytes REQUESTER_DEVICE RESPONDER_DEVICE CASE | --list\n", stderr);
	return list ? 0 : 2;
}
