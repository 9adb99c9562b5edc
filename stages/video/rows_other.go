//go:build !amd64

package video

// Only amd64 has vector code, so these are never called.
var vector = false

func weighRowsVector([]float32, []byte, int, []float32, *geometry) bool       { return false }
func transposeVector(*float32, int, int, *float32, int, int, int)             {}
func filterAcrossVector(_, _ *float32, _ int, _ *int32, _ *float32, _, _ int) {}
func mixVector(_, _, _, _ *float32, _ *[6]float32, _ int)                     {}
func storePackedVector(_ *byte, _, _, _ *float32, _ int)                      {}
func storeHalvesVector(*byte, *float32, int)                                  {}
