package adcwords

import (
	"encoding/binary"
	"errors"
	"fmt"
	"math"
	"math/bits"
	"slices"
)

// The samples are judged once, on a frame or on windowBytes if that is less. Blank frames and the few
// values of a noiseless pattern prove nothing, so the judgement waits for more than those.
const (
	windowBytes = 64 << 10
	leastWords  = 256
	leastValues = 16
	// A count is negligible if it is this many times below another. Good samples come nowhere near:
	// the worst case, a sine at full scale, is six times as often near its peaks as near zero.
	negligible = 64
)

// counts describes the stored words, leaving out the zeros that fill a lost packet.
type counts struct {
	bytes, words, values int
	histogram            [1 << 16]int32
	busy                 [4]int // the words that are neither 0 nor −1, by position in a group of four
}

// Check takes the stored bytes from a position in the recording. It fails, before the end of the first frame that
// shows it, if they are clearly not in the stated encoding. After that frame it costs nothing.
func (d *Decoder) Check(stored []byte, at int64) error {
	c := d.counts
	if c == nil {
		return nil
	}
	window := min(windowBytes, d.config.FrameBytes*d.Expansion())
	c.bytes += len(stored)
	for groups := stored[min(int(-at&7), len(stored)):]; len(groups) >= 8 && c.words < math.MaxInt32-4; groups = groups[8:] {
		c.add(binary.LittleEndian.Uint64(groups))
	}
	if c.bytes < window || c.words < leastWords || c.values < leastValues {
		return nil
	}
	d.counts = nil
	err := d.config.judge(c)
	if err != nil && d.config.Encoding == "" { // unusual samples can look like any of the faults
		return fmt.Errorf("%w. If the samples are right as they are, give --radar-encoding %s", err, TwosComplement)
	}
	return err
}

func (c *counts) add(group uint64) {
	if group == 0 {
		return
	}
	c.words += 4
	for lane := range c.busy {
		w := uint16(group >> (16 * lane))
		if c.histogram[w]++; c.histogram[w] == 1 {
			c.values++
		}
		if w != 0 && w != math.MaxUint16 {
			c.busy[lane]++
		}
	}
}

// between counts the words from lo to hi, both included.
func (c *counts) between(lo, hi int) (n int) {
	for _, count := range c.histogram[lo : hi+1] {
		n += int(count)
	}
	return n
}

// idle says which words of each four carry nothing.
func (c *counts) idle() (lanes [4]bool) {
	for i, n := range c.busy {
		lanes[i] = n*negligible < slices.Max(c.busy[:])
	}
	return lanes
}

// dwarfs reports whether a count is too large for chance, and makes the other negligible.
func dwarfs(many, few int) bool { return many >= leastWords/8 && many > few*negligible }

// offset reports whether the low n bits of the words avoid zero, and either cross the middle of their range or stay
// around it. A radar's IF signal is high-pass filtered, so it keeps crossing its own zero. Clipping also gives the two
// values at the middle, but far more often than their neighbours.
func (c *counts) offset(n int) bool {
	top := 1 << n
	near := func(value, steps int) (count int) {
		for w := value - steps; w < value+steps; w++ {
			for high := 0; high < len(c.histogram); high += top {
				count += int(c.histogram[high+w&(top-1)])
			}
		}
		return count
	}
	clipped, nearZero := near(top/2, 1), near(0, top/32)
	crossing, around := near(top/2, top/512)-clipped, near(top/2, top/8)-clipped
	return crossing > clipped && dwarfs(crossing, nearZero) || around > c.words*3/4 && dwarfs(around, nearZero)
}

// swapped reports whether the words are far smaller with their bytes exchanged. Each value counts once, so that a
// few common ones do not decide. Good words shrink too if they clip, crowd near full scale, are bytes scaled by 256, or
// stay at a few levels that are multiples of 256. Exchanged, those would have a low byte that hardly varies.
func (c *counts) swapped() bool {
	var asStored, exchanged float64
	scaled, levels, last := true, 0, -1
	for w, n := range c.histogram {
		if n > 0 {
			asStored, exchanged = asStored+math.Abs(float64(int16(w))), exchanged+math.Abs(float64(int16(bits.ReverseBytes16(uint16(w)))))
			if scaled = scaled && w&0xff == 0; w>>8 != last {
				levels, last = levels+1, w>>8
			}
		}
	}
	loud := c.between(0x7fff, 0x8000) > c.words/8 || asStored > 0.75*math.MaxInt16*float64(c.values)
	return 3*exchanged < asStored && !loud && !scaled && levels >= leastValues
}

// narrow reports whether the words are signed samples of n bits, with the bits above them clear.
func (c *counts) narrow(n int) bool {
	top, near := 1<<n, 1<<n/32
	return c.between(top, 0xfffe) == 0 && dwarfs(min(c.between(0, near), c.between(top-near, top-1)), c.between(top/2-near, top/2-2)+c.between(top/2+1, top/2+near))
}

// wide reports whether more than a stray few words do not fit in n bits, with their sign extended or not.
func (c *counts) wide(n int) bool {
	return n < 16 && c.between(1<<n, 0xffff-1<<(n-1))*1024 > c.words
}

// decode changes the histogram to that of the decoded words.
func (c *counts) decode(encoding string, n int) {
	stored := slices.Clone(c.histogram[:])
	clear(c.histogram[:])
	for w, count := range stored {
		switch encoding {
		case OffsetBinary:
			w = int(removeOffset(uint16(w), n))
		case BigEndian:
			w = int(bits.ReverseBytes16(uint16(w)))
		}
		c.histogram[w] += count
	}
}

// setting tells a user of the command or of Go how to state an encoding.
func setting(encoding string) string {
	return fmt.Sprintf("give --radar-encoding %s (in Go, set Profile.Encoding)", encoding)
}

const itsLanes = "and the capture card's lanes, which for a TSW1400 with an xWR16xx or 68xx is --radar-lanes 1"

func (c Config) judge(words *counts) error {
	if err := c.judgeLanes(words); err != nil {
		return err
	}
	if c.Encoding == TwoLanesInFour {
		words.histogram[0], words.histogram[0xffff] = 0, 0 // mostly the idle lanes'
	}
	words.decode(c.Encoding, c.Bits)
	for n := 12; n < c.Bits; n += 2 {
		if words.narrow(n) {
			return fmt.Errorf("the profile says %d bits a sample, but the words hold %d, so negative samples would read as large ones: correct its adcCfg line", c.Bits, n)
		}
	}
	wide := words.wide(c.Bits)
	offset, swapped := words.offset(16), (wide || c.Bits == 16) && words.swapped()
	switch lowOffset := words.offset(c.Bits); {
	case (offset || lowOffset || swapped) && c.Encoding != "":
		return fmt.Errorf("the samples are not %s, as that reading puts them far from zero: leave the encoding out", c.Encoding)
	case offset:
		return fmt.Errorf("the samples lie around 32768, so they are offset binary, as a TSW1400 records: %s, %s", setting(OffsetBinary), itsLanes)
	case lowOffset && !wide:
		return fmt.Errorf("the samples lie around %d, so they are offset binary of %d bits: %s, %s", 1<<(c.Bits-1), c.Bits, setting(OffsetBinary), itsLanes)
	case swapped:
		return fmt.Errorf("the samples have their high byte first: %s", setting(BigEndian))
	case wide:
		return fmt.Errorf("the profile says %d bits a sample, but the words hold more: correct its adcCfg line", c.Bits)
	}
	return nil
}

func (c Config) judgeLanes(words *counts) error {
	idle := words.idle()
	lastTwo, minusOnes := idle == [4]bool{2: true, 3: true}, words.between(0xffff, 0xffff) > words.words/4
	switch {
	case c.Encoding == TwoLanesInFour && !lastTwo:
		return fmt.Errorf("the samples are not %s, as the last two words of every four are not the idle ones: leave the encoding out", c.Encoding)
	case c.Encoding == TwoLanesInFour:
		return nil
	case c.Lanes == 4 && (!lastTwo || !minusOnes || c.Receivers <= 2): // there, an idle lane is a receiver that is off or silent
		return nil
	case lastTwo:
		return fmt.Errorf("half of the words are -1 or 0, the last two of every four, so the DCA1000 recorded a two-lane radar in four lanes: %s, "+
			"or set the card's lvdsMode to 2", setting(TwoLanesInFour))
	case idle != [4]bool{}:
		return errors.New("some words of every four are always -1 or 0, so the capture card's lanes or the samples' type are not those of the profile: " +
			"record with the radar's own lanes")
	}
	return nil
}
