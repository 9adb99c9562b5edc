package main

import (
	"syscall"
	"time"
)

// A camera simulates a typical camera SDK, or V4L2. It owns the buffers. The program queues empty
// ones, and gets them back filled.
type camera struct {
	Width, Height, Pitch int // of 8-bit grey pictures, whose rows are padded
	Buffers              int
	Memory               []byte // every buffer, one after another

	queued chan int
	clock  *time.Ticker
	count  byte
}

func openCamera() (c *camera, err error) {
	c = &camera{Width: 1000, Height: 600, Pitch: 1024, Buffers: 4, queued: make(chan int, 4), clock: time.NewTicker(10 * time.Millisecond)}
	c.Memory, err = syscall.Mmap(-1, 0, c.Buffers*c.BufferBytes(), syscall.PROT_READ|syscall.PROT_WRITE, syscall.MAP_ANON|syscall.MAP_PRIVATE)
	return c, err
}

func (c *camera) BufferBytes() int { return c.Pitch * c.Height }

// Queue lets the camera write to a buffer.
func (c *camera) Queue(buffer int) { c.queued <- buffer }

// Next waits for an exposure, and returns the buffer that holds it, or false if none was queued.
func (c *camera) Next() (buffer int, exposed time.Time, ok bool) {
	exposed = <-c.clock.C
	c.count++
	select {
	case buffer = <-c.queued:
	default:
		return 0, exposed, false
	}
	picture := c.Memory[buffer*c.BufferBytes():][:c.BufferBytes()]
	for i := range picture {
		picture[i] = c.count
	}
	return buffer, exposed, true
}

// Stop stops the camera from writing to its buffers, and Close frees them.
func (c *camera) Stop()  { c.clock.Stop() }
func (c *camera) Close() { _ = syscall.Munmap(c.Memory) }
