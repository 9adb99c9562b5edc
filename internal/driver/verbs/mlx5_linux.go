//go:build cgo

package verbs

// #include "shim.h"
import "C"

import (
	"errors"
	"sync"
	"unsafe"

	"github.com/penstock-go/penstock/internal/driver/dynlib"
)

// An mlx5 puts a message of up to 64 bytes in its completion, and the library copies it from there to the receive's address.
// Only a call of the provider's own can turn that off for one queue pair.
var (
	mlx5Library   dynlib.Library
	mlx5Supported = mlx5Library.Optional("mlx5dv_is_supported@MLX5_1.8")
	mlx5CreateQP  = mlx5Library.Optional("mlx5dv_create_qp@MLX5_1.3")

	// The library is also the provider, so without it there is no mlx5.
	haveMlx5 = sync.OnceValue(func() bool {
		return mlx5Library.Load(dynlib.Search{Name: "libmlx5", Files: []string{"libmlx5.so.1"}, SystemOnly: true}) == nil
	})
)

func (d *domain) isMlx5() (bool, error) {
	switch {
	case !haveMlx5():
		return false, nil
	case mlx5Supported.Addr() == 0 || mlx5CreateQP.Addr() == 0:
		return false, errors.New("libmlx5 is too old to receive directly into a region; install rdma-core 22 or later")
	}
	return uint8(mlx5Supported.CallNoAlloc(uintptr(unsafe.Pointer(d.pd.context.device)))) != 0, nil // it returns a bool
}

func (d *domain) createQP(attr *C.struct_pv_qp_init_attr, noScatter bool) (qp *C.struct_pv_qp, err error) {
	if noScatter {
		if noScatter, err = d.isMlx5(); err != nil {
			return nil, err
		}
	}
	if noScatter {
		qp, err = C.pv_create_mlx5_qp(C.uintptr_t(mlx5CreateQP.Addr()), d.pd, attr)
	} else {
		qp, err = C.pv_create_qp(d.pd, attr)
	}
	if qp == nil {
		return nil, errnoOf(err)
	}
	return qp, nil
}
