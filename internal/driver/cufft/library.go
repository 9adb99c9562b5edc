package cufft

import (
	"cmp"
	"fmt"

	"github.com/penstock-go/penstock/internal/driver/dynlib"
)

var (
	lib dynlib.Library

	planMany  = lib.Required("cufftPlanMany")
	setStream = lib.Required("cufftSetStream")
	execC2C   = lib.Required("cufftExecC2C")
	destroy   = lib.Required("cufftDestroy")
)

// search finds the releases of cuFFT that a driver of the given CUDA version can run.
func search(driver int) dynlib.Search {
	files := []string{"libcufft.so.12", "libcufft.so.11", "libcufft.so.10"} // of CUDA 13, CUDA 12, and CUDA 11 or 10
	pip := "nvidia-cufft"
	if driver < 13000 {
		files = files[min(13-driver/1000, 2):]
		pip = fmt.Sprintf("nvidia-cufft-cu%d", max(driver/1000, 11))
	}
	return dynlib.Search{
		Name: "cuFFT", Files: files, Variable: "PENSTOCK_CUFFT",
		Install: "the CUDA toolkit, or run pip install " + pip + ", or set PENSTOCK_CUFFT to the file; or process in host memory",
	}
}

// resultText describes the values of cufftResult. The library has no function for that.
var resultText = map[int]string{
	1:  "the plan is not valid",
	2:  "the GPU is out of memory",
	4:  "an argument is not valid",
	5:  "an internal error: check that cuFFT is no newer than the driver",
	6:  "the transform did not launch",
	7:  "the library did not start: check that it is no newer than the driver",
	8:  "the size is not supported",
	16: "the operation is not supported",
	17: "a library that it needs is missing: install nvJitLink and NVRTC beside it",
}

func check(f *dynlib.Func, code int) error {
	if code == 0 {
		return nil
	}
	return fmt.Errorf("%s: %s (cuFFT error %d)", f.Name(), cmp.Or(resultText[code], "it failed"), code)
}
