// Asynchronous events and completion channels.

static void srq_limit(const char *name, struct ibv_srq *srq)
{
	struct ibv_srq_attr attr;
	MUST(!ibv_query_srq(srq, &attr));
	say(name, text("%d", attr.srq_limit));
}

static void shared_rq(void)
{
	struct ibv_srq *srq = new_srq();
	const enum ibv_qp_type sharers[] = {IBV_QPT_RC, IBV_QPT_UD};
	for (int i = 0; i < 2; i++) {
		const char *name = type_names[sharers[i]];
		struct ibv_qp_init_attr init = usual_init(sharers[i], new_cq(100));
		init.srq = srq;
		join(new_qp(sharers[i]), qp_from(init));
		for (int id = 1; id <= 2 + (i == 0); id++)
			receive(10 * i + id);
		status(text("%s arm", name), ibv_modify_srq(srq, &(struct ibv_srq_attr){.srq_limit = 2}, IBV_SRQ_LIMIT));
		srq_limit(text("%s limit", name), srq);
		send_with(0, 0);
		completions(text("%s first", name), b->recv_cq, 1);
		bytes(text("%s bytes", name), in + i * GRH, 9);
		event(text("%s at the limit", name), NULL);
		send_with(0, 0);
		completions(text("%s second", name), b->recv_cq, 1);
		event(text("%s below the limit", name), srq);
		srq_limit(text("%s limit afterwards", name), srq);
		MUST(!move(b, IBV_QPS_ERR));
		event(text("%s in the error state", name), b);
		completions(text("%s flushes nothing", name), b->recv_cq, 0);
	}
}

static void draining(void)
{
	new_pair(IBV_QPT_RC);
	struct ibv_qp_attr attr = {.qp_state = IBV_QPS_SQD, .en_sqd_async_notify = 1};
	status("to SQD", ibv_modify_qp(a, &attr, IBV_QP_STATE | IBV_QP_EN_SQD_ASYNC_NOTIFY));
	event("drained", a);
	receive(1), send_with(2, IBV_SEND_SIGNALED);
	completions("a send waits", a->send_cq, 0);
	status("to RTS", move(a, IBV_QPS_RTS));
	completions("the send goes", a->send_cq, 1);
	status("to SQD quietly", move(a, IBV_QPS_SQD));
	event("no event", NULL);

	a = new_qp(IBV_QPT_RC), b = new_qp(IBV_QPT_RC);
	raise_to(a, IBV_QPS_RTS, b), raise_to(b, IBV_QPS_RTR, a);
	receive(3), send_with(4, 0);
	event("a message in RTR", b);
}

static void migration(void)
{
	new_pair(IBV_QPT_RC);
	struct ibv_qp_attr attr = usual_attr(IBV_QPS_RTS, 0);
	attr.path_mig_state = IBV_MIG_REARM, attr.alt_ah_attr.sl = 1;
	status("rearm a", ibv_modify_qp(a, &attr, IBV_QP_ALT_PATH | IBV_QP_PATH_MIG_STATE));
	status("rearm b", ibv_modify_qp(b, &attr, IBV_QP_ALT_PATH | IBV_QP_PATH_MIG_STATE));
	for (int id = 0; id < 2; id++)
		receive(id), send_with(id, IBV_SEND_SIGNALED), finish(a->send_cq);
	say("armed", text("%d %d", query(a).path_mig_state, query(b).path_mig_state));
	attr.path_mig_state = IBV_MIG_MIGRATED;
	status("migrate", ibv_modify_qp(a, &attr, IBV_QP_PATH_MIG_STATE));
	event("event here", a);
	receive(2), send_with(3, IBV_SEND_SIGNALED);
	completions("send", a->send_cq, 1);
	event("event at the peer", b);
	attr = query(b);
	say("the peer's path", text("migration %d, sl %d, timeout %d", attr.path_mig_state, attr.ah_attr.sl, attr.timeout));
}

static void take_cq_event(const char *name, struct ibv_comp_channel *channel)
{
	struct ibv_cq *cq;
	void *cq_context;
	if (ibv_get_cq_event(channel, &cq, &cq_context))
		return status(name, errno);
	say(name, cq == b->recv_cq && cq_context == channel ? "event" : "a wrong event");
	ibv_ack_cq_events(cq, 1);
}

static void deliver(unsigned flags)
{
	receive(1), send_with(2, IBV_SEND_SIGNALED | flags), finish(a->send_cq), finish(b->recv_cq);
}

static void channels(void)
{
	struct ibv_comp_channel *channel = ibv_create_comp_channel(context);
	struct ibv_cq *cq = ibv_create_cq(context, 100, channel, channel, 0);
	MUST(channel && cq);
	join(new_qp(IBV_QPT_RC), qp_from(usual_init(IBV_QPT_RC, cq)));
	status("arm", ibv_req_notify_cq(cq, 0));
	receive(1), send_with(2, 0);
	take_cq_event("blocking", channel);
	finish(cq);

	set_blocking(channel->fd, false);
	deliver(0);
	say("not armed", text("%d", is_readable(channel->fd, QUIET_MS)));
	take_cq_event("non-blocking", channel);
	MUST(!ibv_req_notify_cq(cq, 1));
	deliver(0);
	say("unsolicited", text("%d", is_readable(channel->fd, QUIET_MS)));
	deliver(IBV_SEND_SOLICITED);
	say("solicited", text("%d", is_readable(channel->fd, PATIENCE_MS)));
	take_cq_event("solicited, taken", channel);
	take_cq_event("solicited, only once", channel);

	MUST(!ibv_req_notify_cq(cq, 1));
	receive(3);
	MUST(!move(b, IBV_QPS_ERR));
	say("a flush counts as solicited", text("%d", is_readable(channel->fd, PATIENCE_MS)));
	status("destroyed with an event waiting", ibv_destroy_qp(b) ?: ibv_destroy_cq(cq));
	say("the event has gone", text("%d", is_readable(channel->fd, 0)));
	status("destroy", ibv_destroy_comp_channel(channel));
	status("arm without a channel", ibv_req_notify_cq(a->send_cq, 0));
}

static void cq_overrun(void)
{
	struct ibv_cq *cq = new_cq(3);
	// A CQ may hold more than it promises. The requests go as one list, as the overrun stops the queue.
	struct ibv_send_wr list[40];
	struct ibv_qp_init_attr init = usual_init(IBV_QPT_RC, cq);
	init.cap.max_send_wr = COUNT(list);
	join(qp_from(init), new_qp(IBV_QPT_RC));
	struct ibv_sge sge = segment(out, 8);
	for (size_t id = 0; id < COUNT(list); id++) {
		list[id] = request(id, IBV_WR_RDMA_WRITE, &sge);
		list[id].next = id + 1 < COUNT(list) ? &list[id + 1] : NULL;
	}
	post(list[0]);
	event("event", cq);
	completions("first completion", cq, 1);
	status("destroy", ibv_destroy_qp(a) ?: ibv_destroy_cq(cq));
}
