// Posting requests, and the completions and bytes that they give.

static void signalling(void)
{
	for (int all = 0; all <= 1; all++) {
		struct ibv_qp_init_attr init = usual_init(IBV_QPT_RC, new_cq(100));
		init.sq_sig_all = all;
		join(qp_from(init), new_qp(IBV_QPT_RC));
		for (int id = 1; id <= 3; id++)
			receive(id), send_with(id, id == 2 ? IBV_SEND_SIGNALED : 0);
		completions(text("sq_sig_all %d, receives", all), b->recv_cq, 3);
		completions(text("sq_sig_all %d, sends", all), a->send_cq, all ? 3 : 1);
		completions(text("sq_sig_all %d, no more", all), a->send_cq, 0);
	}
}

// Reports a post of a list, with the position of the request that it has refused.
static void post_list(const char *name, struct ibv_send_wr *list)
{
	struct ibv_send_wr *bad = NULL;
	status(name, ibv_post_send(a, list, &bad));
	say(text("%s, bad_wr", name), bad ? text("%td", bad - list) : "unset");
}

static void bad_posts(void)
{
	static struct ibv_sge sges[100];
	static struct ibv_send_wr list[100];
	static struct ibv_recv_wr receives[100];
	for (size_t i = 0; i < COUNT(sges); i++)
		sges[i] = segment(out, 8);

	// An unsignalled request keeps its place until a later one's completion has been polled.
	new_pair(IBV_QPT_RC);
	struct ibv_qp_cap cap = query(a).cap;
	MUST(cap.max_send_wr < COUNT(list) && cap.max_recv_wr < COUNT(receives));
	for (unsigned i = 0; i <= cap.max_send_wr; i++) {
		list[i] = request(i, IBV_WR_RDMA_WRITE, sges);
		list[i].next = i < cap.max_send_wr ? &list[i + 1] : NULL;
		list[i].send_flags = i + 1 >= cap.max_send_wr ? IBV_SEND_SIGNALED : 0;
	}
	post_list("full send queue", list);
	completions("full send queue, completion", a->send_cq, 1);
	post_list("emptied send queue", &list[cap.max_send_wr]);
	finish(a->send_cq);

	struct ibv_recv_wr *bad = NULL;
	for (size_t i = 0; i < COUNT(receives); i++)
		receives[i] = (struct ibv_recv_wr){i, i + 1 < COUNT(receives) ? &receives[i + 1] : NULL, sges, 1};
	status("full receive queue", ibv_post_recv(b, receives, &bad));
	say("full receive queue, bad_wr", text("%td", bad - receives));
	status("full SRQ", ibv_post_srq_recv(new_srq(), receives, &bad));
	say("full SRQ, bad_wr", text("%td", bad - receives));
	receives[1].num_sge = 100;
	status("long scatter list", ibv_post_recv(a, receives, &bad));
	say("long scatter list, bad_wr", text("%td", bad - receives));

	// The request before the bad one stays posted.
	const char *const names[] = {"long gather list", "long inline data", "unknown opcode"};
	for (int i = 0; i < 3; i++) {
		struct ibv_sge big = segment(out, PAGE / 2);
		new_pair(IBV_QPT_RC);
		list[0] = request(1, IBV_WR_RDMA_WRITE, sges), list[0].next = &list[1];
		list[1] = request(2, i == 2 ? 99 : IBV_WR_RDMA_WRITE, i == 1 ? &big : sges);
		list[1].num_sge = i == 0 ? 100 : 1;
		list[1].send_flags |= i == 1 ? IBV_SEND_INLINE : 0;
		post_list(names[i], list);
		completions(text("%s, the request before", names[i]), a->send_cq, 1);
	}
}

static void lists(void)
{
	for (size_t i = 0; i < COUNT(types); i++) {
		for (int is_inline = 0; is_inline <= 1; is_inline++) {
			const char *name = strdupa(text("%s %s", type_names[types[i]], is_inline ? "inline" : "gather"));
			int grh = types[i] == IBV_QPT_UD ? GRH : 0;
			new_pair(types[i]);
			struct ibv_sge gather[] = {segment(out + 1, 3), segment(out + 16, 1), segment(out + 32, 5)};
			struct ibv_sge scatter[] = {segment(in, grh + 2), segment(in + grh + 3, 4), segment(in + grh + 8, 9)};
			MUST(!ibv_post_recv(b, &(struct ibv_recv_wr){1, NULL, scatter, 3}, &(struct ibv_recv_wr *){0}));
			struct ibv_send_wr wr = request(2, IBV_WR_SEND_WITH_IMM, gather);
			wr.num_sge = 3;
			// Inline data needs no key.
			if (is_inline)
				wr.send_flags |= IBV_SEND_INLINE, gather[0].lkey = 0;
			post(wr);
			completions(text("%s, send", name), a->send_cq, 1);
			completions(text("%s, receive", name), b->recv_cq, 1);
			bytes(text("%s, bytes", name), in + grh, 12);
			receive(3);
			wr.num_sge = 0, wr.opcode = IBV_WR_SEND;
			post(wr);
			completions(text("%s, empty", name), b->recv_cq, 1);
		}
	}
	new_pair(IBV_QPT_RC);
	struct ibv_sge sge = segment(out + 8, 8), result = segment(in + 8, 8);
	receive(1);
	post(request(2, IBV_WR_RDMA_WRITE_WITH_IMM, &sge));
	completions("write with immediate data", a->send_cq, 1);
	completions("write with immediate data, receive", b->recv_cq, 1);
	const enum ibv_wr_opcode fetches[] = {IBV_WR_RDMA_READ, IBV_WR_ATOMIC_CMP_AND_SWP, IBV_WR_ATOMIC_FETCH_AND_ADD};
	for (size_t i = 0; i < COUNT(fetches); i++) {
		struct ibv_send_wr wr = request(3, fetches[i], &result);
		if (i > 0)
			wr.wr.atomic.compare_add = 0x0f0e0d0c0b0a0908, wr.wr.atomic.swap = 0x0102;
		post(wr);
		completions(text("opcode %d", fetches[i]), a->send_cq, 1);
		bytes(text("opcode %d, bytes", fetches[i]), in, 17);
	}
}

static void datagrams(void)
{
	new_pair(IBV_QPT_UD);
	struct ibv_ah_attr path = {.grh = {.flow_label = 5, .hop_limit = 6, .traffic_class = 7}, port.lid, 2, 0, 0, 1, 1}, back;
	MUST(!ibv_query_gid(context, 1, 0, &path.grh.dgid) && (ah = ibv_create_ah(pd, &path)));
	receive(1), send_with(2, 0);
	struct ibv_wc wc = completions("with a GRH", b->recv_cq, 1);
	say("source", text("%s, our LID %d, sl %d, pkey %d", name_of(wc.src_qp), wc.slid == port.lid, wc.sl, wc.pkey_index));
	bytes("GRH", in, 8);
	say("GIDs", text("%d %d", !memcmp(in + 8, &path.grh.dgid, 16), !memcmp(in + 24, &path.grh.dgid, 16)));
	bytes("data", in + GRH, 9);
	status("way back", ibv_init_ah_from_wc(context, 1, &wc, (struct ibv_grh *)in, &back));
	say("way back, path", text("our LID %d, sl %d, global %d, flow %d, hops %d, class %d", back.dlid == port.lid, back.sl,
				   back.is_global, back.grh.flow_label, back.grh.hop_limit, back.grh.traffic_class));

	struct ibv_sge sge = segment(out, 8);
	struct ibv_send_wr wr = request(3, IBV_WR_SEND, &sge);
	receive(4);
	wr.wr.ud.remote_qkey = QKEY + 1;
	post(wr);
	completions("wrong Q_Key, send", a->send_cq, 1);
	completions("wrong Q_Key, receive", b->recv_cq, 0);
	wr.wr.ud.remote_qkey = 0x80000000;
	post(wr);
	completions("the sender's own Q_Key", b->recv_cq, 1);
	MUST(!try_receive(b, 5, GRH + 7));
	post(wr);
	completions("no room beside the GRH", b->recv_cq, 1);
}

static void failures(void)
{
	for (size_t i = 0; i < COUNT(types); i++) {
		const char *name = type_names[types[i]];
		new_pair(types[i]);
		receive(1), receive(2);
		MUST(!move(b, IBV_QPS_ERR));
		completions(text("%s flushed receives", name), b->recv_cq, 2);

		// A request that fails or is flushed gives a completion, though it is unsignalled.
		new_pair(types[i]);
		struct ibv_sge good = segment(out, 8), bad = {(uintptr_t)out, 8, ~mr->lkey};
		struct ibv_send_wr first = request(1, IBV_WR_SEND, &bad), second = request(2, IBV_WR_SEND, &good);
		first.next = &second, first.send_flags = second.send_flags = 0;
		post(first);
		completions(text("%s wrong lkey", name), a->send_cq, 2);
		state(text("%s wrong lkey, state", name), a);
		status(text("%s back to RTS", name), move(a, IBV_QPS_RTS));
		receive(3), send_with(4, IBV_SEND_SIGNALED);
		completions(text("%s next send", name), a->send_cq, 1);
	}
	new_pair(IBV_QPT_RC);
	send_with(1, 0);
	completions("no receive", a->send_cq, 1);
	new_pair(IBV_QPT_RC);
	MUST(!try_receive(b, 1, 7));
	send_with(2, 0);
	completions("short receive", b->recv_cq, 1);
	completions("short receive, send", a->send_cq, 1);
}

// Resetting or destroying a queue pair removes its completions, and keeps the others in order.
static void shared_cq(void)
{
	for (int destroys = 0; destroys <= 1; destroys++) {
		const char *name = destroys ? "destroy" : "reset";
		struct ibv_qp_init_attr init = usual_init(IBV_QPT_RC, new_cq(100));
		struct ibv_cq *cq = init.recv_cq;
		struct ibv_qp *senders[2], *receivers[2];
		for (int i = 0; i < 2; i++)
			join(senders[i] = new_qp(IBV_QPT_RC), receivers[i] = qp_from(init));
		for (int id = 0; id < 6; id++) {
			a = senders[id % 2], b = receivers[id % 2];
			receive(id), send_with(id, IBV_SEND_SIGNALED), finish(a->send_cq);
		}
		status(name, destroys ? ibv_destroy_qp(receivers[0]) : move(receivers[0], IBV_QPS_RESET));
		completions(text("%s, left", name), cq, 3);
		completions(text("%s, no more", name), cq, 0);
		if (destroys)
			continue;
		MUST(!move(senders[0], IBV_QPS_RESET));
		join(senders[0], receivers[0]);
		receive(7), send_with(8, 0);
		completions("used again", cq, 1);
	}
}

static void cq_resizing(void)
{
	new_pair(IBV_QPT_RC);
	for (int id = 1; id <= 5; id++)
		receive(id), send_with(id, IBV_SEND_SIGNALED), finish(a->send_cq);
	const int sizes[] = {1000, 7, 2, 0, -1, 1 << 20};
	for (size_t i = 0; i < COUNT(sizes); i++) {
		int before = b->recv_cq->cqe, error = ibv_resize_cq(b->recv_cq, sizes[i]), after = b->recv_cq->cqe;
		status(text("to %d", sizes[i]), error);
		say(text("to %d, size", sizes[i]), after == before ? "same" : after < sizes[i] ? "less" : "enough");
	}
	receive(6), send_with(6, 0);
	completions("kept", b->recv_cq, 6);
}

static void multicast(void)
{
	struct ibv_ah_attr path = {.grh.dgid.raw = {0xff, 0x12, [15] = 1}, .dlid = 0xc001, .is_global = 1, .port_num = 1};
	union ibv_gid *gid = &path.grh.dgid;
	new_pair(IBV_QPT_UD);
	status("RC", ibv_attach_mcast(new_qp(IBV_QPT_RC), gid, path.dlid));
	status("unicast GID", ibv_attach_mcast(b, &(union ibv_gid){.raw = {0xfe, 0x80}}, path.dlid));
	status("unicast LID", ibv_attach_mcast(b, gid, 1));
	status("permissive LID", ibv_attach_mcast(b, gid, 0xffff));
	status("detach first", ibv_detach_mcast(b, gid, path.dlid));
	status("attach", ibv_attach_mcast(b, gid, path.dlid));
	status("attach again", ibv_attach_mcast(b, gid, path.dlid));
	MUST(ah = ibv_create_ah(pd, &path));
	struct ibv_sge sge = segment(out, 8);
	struct ibv_send_wr wr = request(1, IBV_WR_SEND, &sge);
	wr.wr.ud.remote_qpn = 0xffffff;
	receive(2), receive(3), post(wr);
	completions("delivered", b->recv_cq, 1);
	bytes("group in the GRH", in + 24, 16);
	completions("only once", b->recv_cq, 0);
	status("detach", ibv_detach_mcast(b, gid, path.dlid));
	status("detach again", ibv_detach_mcast(b, gid, path.dlid));
	post(wr);
	completions("detached", b->recv_cq, 0);
}
