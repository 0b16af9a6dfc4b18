// Creating and destroying objects: sizes, dependencies, handles and memory.

// Creates a queue pair with one value changed, and reports whether it was granted that much.
#define QP_SIZE(field, value) \
	do { \
		struct ibv_qp_init_attr init = usual_init(IBV_QPT_RC, cq); \
		init.field = value; \
		errno = 0; \
		struct ibv_qp *qp = ibv_create_qp(pd, &init); \
		if (qp && (long)init.field < (long)(value)) \
			say("QP " #field " = " #value, "less"); \
		else \
			made("QP " #field " = " #value, qp); \
	} while (0)
#define SRQ_SIZE(depth, segments) \
	MADE("SRQ of " #depth " by " #segments, ibv_create_srq(pd, &(struct ibv_srq_init_attr){.attr = {depth, segments, 0}}))

static void sizes(void)
{
	struct ibv_cq *cq = new_cq(1);
	QP_SIZE(cap.max_send_wr, 0);
	QP_SIZE(cap.max_recv_wr, 0);
	QP_SIZE(cap.max_send_sge, 0);
	QP_SIZE(cap.max_recv_sge, 0);
	QP_SIZE(cap.max_send_wr, 1000);
	QP_SIZE(cap.max_send_wr, limits.max_qp_wr + 1);
	QP_SIZE(cap.max_recv_wr, limits.max_qp_wr + 1);
	QP_SIZE(cap.max_send_wr, UINT32_MAX);
	QP_SIZE(cap.max_send_sge, limits.max_sge);
	QP_SIZE(cap.max_recv_sge, limits.max_sge);
	QP_SIZE(cap.max_send_sge, 65);
	QP_SIZE(cap.max_recv_sge, 65);
	QP_SIZE(cap.max_inline_data, 400);
	QP_SIZE(cap.max_inline_data, 2000);
	QP_SIZE(qp_type, 99);
	QP_SIZE(qp_type, IBV_QPT_RAW_PACKET);
	MADE("CQ of 0", ibv_create_cq(context, 0, NULL, NULL, 0));
	MADE("CQ of -1", ibv_create_cq(context, -1, NULL, NULL, 0));
	MADE("CQ above the limit", ibv_create_cq(context, limits.max_cqe + 1, NULL, NULL, 0));
	MADE("CQ on vector -1", ibv_create_cq(context, 1, NULL, NULL, -1));
	MADE("CQ beyond the vectors", ibv_create_cq(context, 1, NULL, NULL, context->num_comp_vectors));
	say("CQ of 100", new_cq(100)->cqe >= 100 ? "enough" : "less");
	SRQ_SIZE(1, 0);
	SRQ_SIZE(1, limits.max_srq_sge);
	SRQ_SIZE(1, 65);
	SRQ_SIZE(limits.max_srq_wr + 1, 1);
	struct ibv_srq *srq = new_srq();
	status("SRQ limit above its size", ibv_modify_srq(srq, &(struct ibv_srq_attr){.srq_limit = 1000}, IBV_SRQ_LIMIT));
	status("SRQ resized", ibv_modify_srq(srq, &(struct ibv_srq_attr){.max_wr = 100}, IBV_SRQ_MAX_WR));
	for (int number = 0; number <= 3; number += 3) {
		status(text("query port %d", number), ibv_query_port(context, number, &(struct ibv_port_attr){0}));
		status(text("GID of port %d", number), ibv_query_gid(context, number, 0, &(union ibv_gid){0}));
		status(text("P_Key of port %d", number), ibv_query_pkey(context, number, 0, &(__be16){0}));
		MADE(text("AH on port %d", number), ibv_create_ah(pd, &(struct ibv_ah_attr){.dlid = 1, .port_num = number}));
	}
	status("GID beyond the table", ibv_query_gid(context, 1, port.gid_tbl_len, &(union ibv_gid){0}));
	status("P_Key beyond the table", ibv_query_pkey(context, 1, port.pkey_tbl_len, &(__be16){0}));
	MADE("window of type 1", ibv_alloc_mw(pd, IBV_MW_TYPE_1));
	MADE("window of type 2", ibv_alloc_mw(pd, IBV_MW_TYPE_2));
}

static void busy(void)
{
	struct ibv_comp_channel *channel = ibv_create_comp_channel(context);
	struct ibv_qp_init_attr init = usual_init(IBV_QPT_UD, ibv_create_cq(context, 1, NULL, channel, 0));
	init.recv_cq = new_cq(1), init.srq = new_srq();
	struct ibv_qp *qp = qp_from(init);
	union ibv_gid gid = {.raw = {0xff, 0x12, [15] = 1}};
	MUST(!ibv_attach_mcast(qp, &gid, 0xc001));
	status("channel with a CQ", ibv_destroy_comp_channel(channel));
	status("CQ with a send queue", ibv_destroy_cq(init.send_cq));
	status("CQ with a receive queue", ibv_destroy_cq(init.recv_cq));
	status("SRQ with a QP", ibv_destroy_srq(init.srq));
	status("QP in a group", ibv_destroy_qp(qp));
	MUST(!ibv_detach_mcast(qp, &gid, 0xc001));
	status("free QP", ibv_destroy_qp(qp));
	status("free CQ", ibv_destroy_cq(init.send_cq));
	status("free channel", ibv_destroy_comp_channel(channel));
	status("free SRQ", ibv_destroy_srq(init.srq));
	status("PD with a region", ibv_dealloc_pd(pd));
	MUST(pd = ibv_alloc_pd(context));
	struct ibv_srq *srq = new_srq();
	status("PD with an SRQ", ibv_dealloc_pd(pd));
	MUST(!ibv_destroy_srq(srq));
	qp = new_qp(IBV_QPT_RC);
	status("PD with a QP", ibv_dealloc_pd(pd));
	MUST(!ibv_destroy_qp(qp));
	status("free PD", ibv_dealloc_pd(pd));
}

// Makes a call while the object's handle is one that the kernel has not given out.
#define WRONG(object, report, call) (object->handle ^= 0x5a5a5a, report(#call " with a wrong " #object, call), object->handle ^= 0x5a5a5a)

static void handles(void)
{
	struct ibv_qp *qp = new_qp(IBV_QPT_RC);
	struct ibv_cq *cq = new_cq(1);
	struct ibv_srq *srq = new_srq();
	struct ibv_qp_init_attr init = usual_init(IBV_QPT_RC, cq);
	struct ibv_qp_attr attr = {0};
	struct ibv_srq_attr sizes;
	WRONG(pd, status, ibv_dealloc_pd(pd));
	WRONG(mr, status, ibv_dereg_mr(mr));
	WRONG(cq, status, ibv_destroy_cq(cq));
	WRONG(srq, status, ibv_destroy_srq(srq));
	WRONG(qp, status, ibv_destroy_qp(qp));
	WRONG(pd, MADE, ibv_reg_mr(pd, out, 1, 0));
	WRONG(pd, MADE, ibv_create_qp(pd, &init));
	WRONG(cq, MADE, ibv_create_qp(pd, &init));
	WRONG(cq, status, ibv_resize_cq(cq, 100));
	WRONG(srq, status, ibv_query_srq(srq, &sizes));
	WRONG(qp, status, ibv_modify_qp(qp, &attr, IBV_QP_STATE));
	WRONG(qp, status, ibv_query_qp(qp, &attr, IBV_QP_STATE, &init));
}

static void regions(void)
{
	for (int bit = 0; bit <= 20; bit++)
		MADE(text("access bit %d", bit), ibv_reg_mr(pd, out, PAGE, 1 << bit));
	uint8_t *pages = mmap(NULL, 4 * PAGE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
	MUST(pages != MAP_FAILED && !mprotect(pages, PAGE, PROT_READ) && !mprotect(pages + PAGE, PAGE, PROT_NONE));
	MUST(!munmap(pages + 3 * PAGE, PAGE));
	MADE("unmapped", ibv_reg_mr(pd, pages + 3 * PAGE, PAGE, 0));
	MADE("partly unmapped", ibv_reg_mr(pd, pages + 2 * PAGE, PAGE + 1, IBV_ACCESS_LOCAL_WRITE));
	MADE("read-only, to read", ibv_reg_mr(pd, pages, PAGE, IBV_ACCESS_REMOTE_READ));
	MADE("read-only, to write", ibv_reg_mr(pd, pages, PAGE, IBV_ACCESS_LOCAL_WRITE));
	MADE("inaccessible", ibv_reg_mr(pd, pages + PAGE, PAGE, 0));
	MADE("null", ibv_reg_mr(pd, NULL, PAGE, 0));
	MADE("empty", ibv_reg_mr(pd, out, 0, 0));
	MADE("wrapping around", ibv_reg_mr(pd, out, SIZE_MAX, 0));
	MADE("iova elsewhere in its page", ibv_reg_mr_iova(pd, out + 1, 8, 0x5002, 0));

	// Each region straddles two pages. The second write goes one byte beyond its end.
	uint64_t addresses[] = {(uintptr_t)in + PAGE - 3, 0x7000 + PAGE - 3};
	for (int i = 0; i < 2; i++) {
		const char *name = i ? "at an iova" : "unaligned";
		struct ibv_mr *small = ibv_reg_mr_iova(pd, in + PAGE - 3, 7, addresses[i], ALL_ACCESS);
		MUST(small);
		new_pair(IBV_QPT_RC);
		for (int length = 7; length <= 8; length++) {
			struct ibv_sge sge = segment(out + length, length);
			struct ibv_send_wr wr = request(1, IBV_WR_RDMA_WRITE, &sge);
			wr.wr.rdma.remote_addr = addresses[i], wr.wr.rdma.rkey = small->rkey;
			post(wr);
			completions(text("%s, write of %d", name, length), a->send_cq, 1);
		}
		bytes(text("%s, bytes", name), in + PAGE - 4, 9);
		event(text("%s, event", name), b);
	}

	// The card goes on using the pinned page, which the program can no longer see.
	memset(pages + 2 * PAGE, 0x5a, PAGE);
	struct ibv_mr *gone = ibv_reg_mr(pd, pages + 2 * PAGE, PAGE, ALL_ACCESS);
	new_pair(IBV_QPT_RC);
	MUST(gone && !munmap(pages + 2 * PAGE, PAGE));
	post(request(1, IBV_WR_RDMA_WRITE, &(struct ibv_sge){(uintptr_t)gone->addr, 4, gone->lkey}));
	completions("unmapped later, write", a->send_cq, 1);
	bytes("unmapped later, bytes", in, 5);
	status("unmapped later, deregistered", ibv_dereg_mr(gone));
}
