from harness import ON_CPU, torchrun


def test_ring_attention_matches_plain_attention_and_is_bit_identical_under_a_profile():
    job = torchrun(
        4,
        """
        import planted, torch, torch.distributed as dist, rankprof
        from rankprof.demo.ring_attention import RingAttention

        planted.start()
        *inputs, d_output = torch.randn(4, 2, 3, 4 * 8, 5, dtype=torch.float64)

        def mine(tensor):
            return tensor.chunk(4, dim=2)[dist.get_rank()]

        def attend(attention, inputs, d_output):
            inputs = [tensor.clone().requires_grad_() for tensor in inputs]
            output = attention(*inputs)
            return torch.stack([output, *torch.autograd.grad(output, inputs, d_output)])

        attention = torch.nn.functional.scaled_dot_product_attention
        plain = attend(lambda *qkv: attention(*qkv, is_causal=True), inputs, d_output)
        bare = attend(RingAttention.apply, map(mine, inputs), mine(d_output))
        with rankprof.profile(), rankprof.iteration():
            profiled = attend(RingAttention.apply, map(mine, inputs), mine(d_output))
        error = (bare - torch.stack([mine(each) for each in plain])).abs().max().item()
        planted.tell(error=error, identical=torch.equal(bare, profiled))
        planted.finish()
        """,
        env=ON_CPU,
    )
    assert [(facts["error"] < 1e-12, facts["identical"]) for facts in job.facts.values()] == [(True, True)] * 4
