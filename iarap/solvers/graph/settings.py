"""The settings of the default solver. Each is available as `model.NAME`."""

from dataclasses import dataclass
from typing import Annotated

from iarap.settings import Range, UnitInterval, Weight

Positive = Annotated[float, Range(1e-6, 1e6)]


@dataclass(frozen=True)
class GraphSettings:
    """Solver settings. Lengths are scale-invariant: in cluster sizes, local radii or fractions of a limb."""

    # Discretization
    cells: Annotated[
        int, Range(200, 100_000), "number of surface clusters, which small handles can double"
    ] = 4200
    spacing: Annotated[float, Range(1, 6), "distance between nodes, in clusters"] = 2.5
    joint_spacing: Annotated[float, Range(0.3, 1), "factor on the node spacing at the joints of limbs"] = 0.6
    crease_spacing: Annotated[
        float, Range(0.2, 1), "factor on the node spacing in creases, such as an armpit"
    ] = 0.45
    handle_resolution: Annotated[
        float, Range(1, 100), "clusters across the neighborhood of a moving handle"
    ] = 12.0

    # Components
    attachment_gap: Annotated[
        UnitInterval, "largest distance to an attached component, over the object's size"
    ] = 0.1
    scenery_size: Annotated[Positive, "a component this many times the object's size stays at rest"] = 4.0
    rigid_size: Annotated[
        UnitInterval, "a component below this fraction of the object's size stays rigid"
    ] = 0.05

    # Skeleton
    centrality: Annotated[float, Range(0, 8), "exponent of the width in the cost of a skeleton path"] = 3.0
    protrusion: Annotated[Positive, "least length of a branch, in radii of the part that it leaves"] = 1.6
    fork_ratio: Annotated[UnitInterval, "relative size of a side branch that ends a trunk section"] = 0.4
    pair_tolerance: Annotated[Positive, "largest dissimilarity of the two limbs of a pair"] = 3.0
    girdle_offset: Annotated[Weight, "distance of a clavicle's joint from the spine, in trunk radii"] = 0.33
    root_offset: Annotated[Weight, "distance of a shoulder or hip from the spine, in trunk radii"] = 0.4
    root_offset_gain: Annotated[
        Weight, "increase of root_offset per unit of log(trunk radius / limb radius)"
    ] = 1.2
    root_margin: Annotated[
        Weight, "skin this far before a marked shoulder or hip follows the limb, in limb radii"
    ] = 0.35
    wrist_position: Annotated[
        float, Range(0.5, 0.9), "expected position of a wrist or ankle along its limb"
    ] = 0.78
    wrist_margin: Annotated[
        float, Range(0, 0.15), "distance before wrist_position at which a wrist or ankle may bend"
    ] = 0.06
    hinge_position: Annotated[
        float, Range(0.3, 0.7), "expected position of an elbow or knee before the wrist"
    ] = 0.48
    bend_evidence: Annotated[Weight, "weight of the bends at rest against the expected joint positions"] = 5.0
    rest_bend: Annotated[Positive, "offset over length of a rest bend that orients a hinge"] = 0.03
    skin_blend: Annotated[Positive, "width over which skin weights blend, in local radii"] = 0.6

    # Inverse kinematics. Stiffnesses are relative to that of a section of the trunk one radius long.
    appendage_stiffness: Annotated[Positive, "stiffness of a neck, a tail or another unpaired branch"] = 2.0
    width_exponent: Annotated[
        float, Range(0, 4), "exponent of the relative radius in the stiffness of the trunk and appendages"
    ] = 0.3
    girdle_stiffness: Annotated[Positive, "stiffness of a clavicle"] = 2.8
    leg_girdle_stiffness: Annotated[Positive, "stiffness of the joint between the spine and a hip"] = 0.6
    root_stiffness: Annotated[Positive, "stiffness of a shoulder or hip"] = 0.17
    hinge_stiffness: Annotated[Positive, "stiffness of an elbow or knee"] = 0.06
    distal_stiffness: Annotated[Positive, "stiffness of each joint in a wrist or ankle"] = 0.38
    twist_factor: Annotated[Positive, "factor on a joint's stiffness about its bone's axis"] = 1.4
    distal_twist_factor: Annotated[Positive, "factor on the twist stiffness of a wrist or ankle"] = 0.6
    off_axis_factor: Annotated[Positive, "factor on a hinge's stiffness about its other axes"] = 4.0
    hyperextension_factor: Annotated[Positive, "factor on a hinge's stiffness against its direction"] = 4.0
    unmarked_factor: Annotated[
        Positive, "factor on the stiffness of the trunk and appendages, if joints are marked"
    ] = 5.0
    marked_factor: Annotated[Positive, "factor on the stiffness of a marked joint"] = 0.2
    shear_stiffness: Annotated[
        Positive, "stiffness against a joint's translation across its bone, per squared radius"
    ] = 7.0
    stretch_stiffness: Annotated[Positive, "stiffness against a joint's translation along its bone"] = 1.5
    friction: Annotated[Weight, "angle in radians below which a joint's cost is mostly linear"] = 0.1
    spine_friction: Annotated[Weight, "additional friction in the spine while a limb is at rest"] = 1.0
    rest_angle: Annotated[Positive, "total rotation of a limb's joints below which it is at rest"] = 0.15

    # Surface energy. Each term is a squared strain, averaged over the surface.
    knee: Annotated[float, Range(1e-4, 10), "strains above this cost linearly"] = 0.04
    hardening: Annotated[Weight, "weight of the squared strain above the knee, against necking"] = 0.02
    normal: Annotated[Weight, "weight of rotating each normal with its patch"] = 0.005
    thickness: Annotated[Weight, "weight of preserving the distance to the opposite side of the solid"] = 0.06
    agreement: Annotated[Weight, "weight of overlapping nodes having the same map, against creases"] = 0.1
    volume: Annotated[Weight, "weight of the volume of each closed component"] = 3.0
    handle: Annotated[Weight, "weight of the handles"] = 300.0
    handle_tolerance: Annotated[
        Positive, "handle error, over the diagonal, above which the handle weight rises"
    ] = 0.004
    conflict_distance: Annotated[
        Positive, "error in the skinned pose, in clusters, that releases a handle point"
    ] = 2.0
    attachment: Annotated[Weight, "weight of the springs between attached components"] = 0.3
    skeleton: Annotated[Weight, "weight of the skinned pose on limbs; 0 uses it only as the start"] = 5.0
    handle_blend: Annotated[
        Positive, "width over which the skinned pose blends into a handle, in local radii"
    ] = 0.8
    trunk_skeleton: Annotated[
        UnitInterval, "factor on the skeleton weight on the trunk of a shape that has limbs"
    ] = 0.1
    rest_skeleton: Annotated[
        UnitInterval, "factor on the skeleton weight where the skeleton does not move"
    ] = 0.04
    articulation: Annotated[
        Positive, "total rotation of a limb's joints, in radians, for the full skeleton weight"
    ] = 1.0
    joint_gap: Annotated[Positive, "translation of a joint, in radii, that halves the skeleton weight"] = 2.0
    sheet_ratio: Annotated[
        Positive, "distance from the skeleton, in radii, that halves the skeleton weight"
    ] = 2.5
    crease_softness: Annotated[Positive, "factor on the patches' weight where skinning strains them"] = 0.03
    tolerance: Annotated[
        UnitInterval, "converged when five steps lower the energy by less than this fraction"
    ] = 0.003
