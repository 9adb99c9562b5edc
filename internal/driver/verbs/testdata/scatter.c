// Checks what the shim passes to mlx5dv_create_qp.
#include <assert.h>
#include <infiniband/mlx5dv.h>

#include "shim.h"

static struct ibv_context context;
static struct ibv_pd pd = {.context = &context};
static struct ibv_cq cq;
static struct ibv_qp qp;

static struct ibv_qp *create(struct ibv_context *c, struct ibv_qp_init_attr_ex *attr, struct mlx5dv_qp_init_attr *mlx5) {
	assert(c == &context && attr->pd == &pd && attr->comp_mask == IBV_QP_INIT_ATTR_PD);
	assert(attr->recv_cq == &cq && attr->cap.max_inline_data == 64 && attr->qp_type == IBV_QPT_RC && !attr->sq_sig_all);
	assert(mlx5->comp_mask == MLX5DV_QP_INIT_ATTR_MASK_QP_CREATE_FLAGS);
	assert(mlx5->create_flags == MLX5DV_QP_CREATE_DISABLE_SCATTER_TO_CQE);
	return &qp;
}

int main(void) {
	struct pv_qp_init_attr attr = {.recv_cq = (void *)&cq, .max_inline_data = 64, .qp_type = PV_QPT_RC};
	return (void *)pv_create_mlx5_qp((uintptr_t)create, (void *)&pd, &attr) != &qp;
}
